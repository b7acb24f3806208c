"""Reads what a trace computed off its module."""

from typing import Any

from torch_mlir import ir

from confluir.frontends.captured import Captured
from confluir.frontends.edits import Outputs
from confluir.frontends.probing.dataflow import Dataflow, Value
from confluir.ir.context import main_function
from confluir.runtime.digests import digest_of

_COMMUTATIVE = ("add", "mul", "maximum", "minimum", "bitwise_and", "bitwise_or", "logical_and", "logical_or")
_COPIES = ("torch.aten.contiguous", "torch.aten.clone")


def dataflow_of(captured: Captured) -> Dataflow:
    signature, flow = captured.unit.signature, Dataflow()
    block = main_function(captured.unit.module).regions[0].blocks[0]
    # The stored tensors come in the order of their first use, so their positions mean nothing.
    stored = zip([*signature.state, *captured.unit.weights], [*captured.state, *captured.weights], strict=True)
    keys = [*range(len(signature.inputs)), *(digest_of(x) if "constant_" in s.name else s.name for s, x in stored)]
    values = {argument: flow.add("input", key) for argument, key in zip(block.arguments, keys, strict=True)}
    returned = _read_block(block, values, flow, depth=0)

    flow.updates = {keys[position]: value for position, value in zip(signature.updates, returned, strict=False)}
    flow.results = returned[len(signature.updates) :]
    flow.conditions = [guard.condition for guard in signature.guards]
    flow.outputs = Outputs(signature.results, signature.edits, ())
    return flow


def _read_block(block: ir.Block, values: dict[ir.Value, Value], flow: Dataflow, depth: int) -> list[Value]:
    """Returns the operands of its last op."""
    operands: list[Value] = []
    for op in (each.operation for each in block):
        operands, bodies = [values[operand] for operand in op.operands], list[Any]()
        for body in (body for region in op.regions for body in region.blocks):
            values |= {x: flow.add("parameter", depth, number) for number, x in enumerate(body.arguments)}
            bodies += ["body", *_read_block(body, values, flow, depth + 1)]
        if op.name in _COPIES:
            values[op.result] = operands[0]
        elif _commutes(op):
            name = f"{op.name.split('.')[2]} {_dtype(op.result)}"
            values[op.result] = flow.add(name, *operands[:2], commutes=True)
        else:
            attributes = [f"{name} = {op.attributes[name]}" for name in op.attributes]
            step = flow.add(op.name, *operands, *attributes, *bodies)
            values |= {result: flow.add("item", step, number) for number, result in enumerate(op.results)}
    return operands


def _commutes(op: ir.Operation) -> bool:
    """Unless an operand is scaled, or promoted at a point that depends on the order."""
    if not op.name.startswith("torch.aten.") or op.name.split(".")[2] not in _COMMUTATIVE:
        return False
    first, second, *scales = op.operands
    is_unscaled = all(str(scale.owner).endswith("torch.constant.int 1") for scale in scales)
    return is_unscaled and all(_dtype(x) == _dtype(op.result) for x in (first, second) if "tensor" in str(x.type))


def _dtype(value: ir.Value) -> str:
    return str(value.type).rpartition(",")[2]
