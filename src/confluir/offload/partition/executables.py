"""Replaces each outlined graph by a reference to its compiled form, and lowers that to a call on buffers."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch_mlir import ir
from torch_mlir.dialects import func

from confluir import dtypes
from confluir.formula import Size
from confluir.ir import shapes
from confluir.ir.builder import Builder, active_builder
from confluir.ir.context import create, to_bytecode
from confluir.ir.tensor import Tensor
from confluir.ir.types import builtin_tensor_type, integer, torch_tensor_type
from confluir.lowering.linalg.loops import empty
from confluir.lowering.registry import RuleSet, rule
from confluir.lowering.rewrite import Replay
from confluir.lowering.unit import Unit
from confluir.offload.partition.candidates import body_of
from confluir.offload.region import Region
from confluir.runtime.offload_abi import OWN_MEMORY, REGION


class Reference(NamedTuple):
    graph: str
    number: int
    region: Region
    operands: Sequence[int]  # which of the outlined op's operands each input is


def refer_to_executables(unit: Unit, references: Mapping[ir.Operation, Reference], provider: str) -> Unit:
    """Each operand of a `torch.operator "<provider>.executable"` is permuted so that it is row-major in memory."""
    rule(f"{provider}.executable")(partial(_executable, provider))
    rules = RuleSet(to_linalg=False)
    with Builder(unit.arguments, intercept=rules) as builder:
        replay = _ReferringReplay(builder, rules, references, provider)
        module = builder.finish(replay.run(body_of(unit.module), builder.arguments))
    return unit.with_module(module, tuple(builder.guards.values()))


class _ReferringReplay(Replay):
    def __init__(
        self, builder: Builder, rules: RuleSet, references: Mapping[ir.Operation, Reference], provider: str
    ) -> None:
        super().__init__(builder, rules)
        self._references, self._provider = references, provider
        self._stored: dict[tuple[ir.Value, tuple[int, ...]], Tensor] = {}

    def _lower(self, op: ir.Operation) -> list[Any]:
        if op not in self._references:
            return super()._lower(op)
        graph, number, region, operands = self._references[op]
        inputs = []
        for position, tensor in zip(operands, region.inputs, strict=True):
            key = op.operands[position], tensor.order
            if key not in self._stored:
                self._stored[key] = self._values[key[0]].permute(tensor.order)
            inputs.append(self._stored[key])
        output = region.output
        shape, dtype = [output.shape[dim] for dim in output.order], dtypes.lookup(output.dtype)
        stored = self._stored[op.result, output.order] = _executable(
            self._provider, graph, number, shape, dtype.code, *inputs
        )
        return [stored.permute(shapes.inverse(output.order))]


def _executable(provider: str, graph: str, number: int, shape: Sequence[Size], code: int, *inputs: Tensor) -> Tensor:
    builder, dtype = active_builder.get(), dtypes.lookup(code)
    if not builder.builtin:
        settings = zip((graph, number, list(shape), code), ("str", "int", "List[int]", "int"), strict=True)
        operands = [*(builder.operand(*setting) for setting in settings), *map(builder.as_torch, inputs)]
        name = ir.StringAttr.get(f"{provider}.executable")
        op = ir.Operation.create("torch.operator", [torch_tensor_type(shape, dtype)], operands, {"name": name})
        return Tensor(op.result, shape, dtype)
    type_, callee = builtin_tensor_type(shape, dtype), f"{provider}.{graph}"
    destination = empty(shape, dtype).value
    operands = [*map(builder.as_builtin, inputs), destination]
    if callee not in ir.SymbolTable(builder.module.operation):
        signature = [value.type for value in operands], [type_]
        func.FuncOp(callee, signature, visibility="private", ip=ir.InsertionPoint(builder.module.body))
    attributes = {"callee": ir.FlatSymbolRefAttr.get(callee), REGION: integer(number)}
    return Tensor(create("func.call", type_, operands, **attributes), shape, dtype)


def call_on_buffers(unit: Unit, has_own_memory: bool) -> Unit:
    """A call now returns nothing, and writes to its last operand."""
    module = ir.Module.parse(to_bytecode(unit.module))
    declarations, buffers = ir.SymbolTable(module.operation), dict[ir.Value, ir.Value]()
    for op in [view.operation for view in body_of(module) if view.operation.name == "func.call"]:
        *inputs, destination = op.operands
        with ir.InsertionPoint(op), op.location:
            for value in (value for value in inputs if value not in buffers):
                buffers[value] = create("bufferization.to_buffer", _memref(value), [value], read_only=ir.UnitAttr.get())
            sizes = [_size(destination, dim) for dim, size in enumerate(destination.type.shape) if size < 0]
            segments = ir.DenseI32ArrayAttr.get([len(sizes), 0])
            output = create("memref.alloc", _memref(destination), sizes, operandSegmentSizes=segments)
            operands = [*(buffers[value] for value in inputs), output]
            attributes = {name: op.attributes[name] for name in ("callee", REGION)}
            create("func.call", None, operands, **attributes, **{OWN_MEMORY: ir.BoolAttr.get(has_own_memory)})
            result = create("bufferization.to_tensor", op.result.type, [output], restrict=ir.UnitAttr.get())
        buffers[result] = output
        signature = ir.FunctionType.get([value.type for value in operands], [])
        declarations[attributes["callee"].value].attributes["function_type"] = ir.TypeAttr.get(signature)
        op.result.replace_all_uses_with(result)
        op.erase()
    return unit.with_module(module)


def _memref(value: ir.Value) -> ir.Type:
    return ir.MemRefType.get(value.type.shape, value.type.element_type)


def _size(value: ir.Value, dim: int) -> ir.Value:
    index = ir.IndexType.get()
    return create("tensor.dim", index, [value, create("arith.constant", index, value=ir.IntegerAttr.get(index, dim))])
