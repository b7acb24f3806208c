"""Calls of a provider's graphs: reads them, and decides where their tensors lie and when they cross to the host."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch_mlir import ir

from confluir.codegen.graph.nodes import Node, ProviderCall, dense_copy
from confluir.codegen.kernels.steps import Step
from confluir.codegen.plan.memory import Place, plan_arena
from confluir.formula import Size, row_major_strides
from confluir.ir.types import scalar_dtype
from confluir.runtime.offload_abi import DEVICE_ALIGNMENT, OWN_MEMORY, REGION, Operand, Site


def read_provider_op(op: ir.Operation, reader: Any) -> bool:
    """Whether `op` is such a call, or deals with a buffer for one."""
    if not op.name.startswith(("bufferization.to_", "memref.alloc", "func.call")):
        return False
    operands = [reader.values[value] for value in op.operands]
    if op.name == "bufferization.to_buffer":
        reader.values[op.result] = dense_copy(operands[0])  # which is dropped if it turns out to change nothing
    elif op.name == "memref.alloc":
        dynamic = map(reader.size, operands)
        shape = tuple(next(dynamic) if size < 0 else size for size in op.result.type.shape)
        dtype = scalar_dtype(op.result.type.element_type)
        reader.values[op.result] = Node(shape, dtype, reader.where, strides=row_major_strides(shape))
    elif op.name == "func.call" and REGION in op.attributes:
        settings = op.attributes[REGION].value, op.attributes[OWN_MEMORY].value
        operands[-1].producer = ProviderCall(operands[:-1], operands[-1:], *settings)
    elif op.name == "bufferization.to_tensor" and isinstance(operands[0], Node):
        reader.values[op.result] = operands[0]
    else:
        return False
    return True


def place_sites(steps: Sequence[Step], prepared: Mapping[Node, Place]) -> tuple[list[Step], tuple[Site, ...], Size]:
    """The steps, whose calls now name only host buffers; the sites; and the size of the provider's own arena."""
    calls = [step for step in steps if isinstance(step.kernel, ProviderCall)]
    remote = [step for step in calls if isinstance(step.kernel, ProviderCall) and step.kernel.has_own_memory]
    offsets, device_bytes = plan_arena(remote, prepared, alignment=DEVICE_ALIGNMENT) if remote else ({}, 0)
    read_by_host = {node for step in steps if not isinstance(step.kernel, ProviderCall) for node in step.buffers}
    resident: set[Node] = set()
    sites: list[Site] = []

    def operand(node: Node, is_output: bool) -> Operand:
        if node in prepared:
            return Operand(node.nbytes, prepared=int(prepared[node].offset))
        if node not in offsets:
            return Operand(node.nbytes, on_host=True)
        crosses = node in read_by_host or node.slot is not None if is_output else node not in resident
        resident.add(node)
        return Operand(node.nbytes, on_host=crosses, device=offsets[node])

    def placed(step: Step) -> Step:
        if not isinstance(step.kernel, ProviderCall):
            if any(node not in step.buffers for node in step.outputs):  # it may be updating an argument in place
                resident.difference_update(node for node in step.buffers if node.slot is not None and node.expr is None)
            return step
        operands = tuple(operand(node, at == len(step.buffers)) for at, node in enumerate(step.buffers, 1))
        sites.append(Site(step.kernel.region, operands))
        buffers = tuple(node for node, own in zip(step.buffers, operands, strict=True) if own.on_host)
        return replace(step, kernel=replace(step.kernel, site=len(sites) - 1), buffers=buffers)

    return list(map(placed, steps)), tuple(sites), device_bytes
