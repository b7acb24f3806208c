"""Imports a TorchScript graph as a function of the torch dialect, node for node."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch_mlir import ir
from torch_mlir.dialects import func
from torch_mlir.dialects import torch as dialect

from confluir.frontends.torch.sandbox.source_lines import Frames
from confluir.frontends.torchscript import graphs
from confluir.frontends.torchscript.classes import Classes
from confluir.frontends.torchscript.literals import is_literal, literal
from confluir.frontends.torchscript.values import Box
from confluir.ir import locations
from confluir.ir.context import create
from confluir.ir.types import integer

CONSTANT = "confluir.constant"  # a position among the constants: the value of the op, or what else defines it
_DETAILS = {
    "prim::GetAttr": lambda node: node.s("name"),
    "prim::SetAttr": lambda node: node.s("name"),
    "prim::CallMethod": lambda node: node.s("name"),
    "prim::PythonOp": lambda node: node.pyname(),
    "prim::Enter": lambda node: str(node.input().type()),
    "prim::isinstance": lambda node: node.tys("types"),
    "prim::ConstantChunk": lambda node: (node.i("chunks"), node.i("dim")),
}


class FunctionImporter:
    """Imports one function, and with importers of their own the methods that it calls."""

    def __init__(self, module: ir.Module, classes: Classes, constants: list[Any]) -> None:
        self._module, self._classes, self._constants = module, classes, constants
        self._values: dict[int, ir.Value] = {}

    def add(self, name: str, graph: Any, *, public: bool) -> None:
        graph = graphs.prepared(graph, self._classes.is_module)
        types = self._types(graph.inputs()), self._types(graph.outputs())
        with ir.InsertionPoint(self._module.body):
            block = func.FuncOp(name, types, visibility=None if public else "private").add_entry_block()
        self._fill(block, graph, [], "func.return", types[1])

    def method(self, owner: Any, name: str) -> str:
        """The symbol of its function."""
        class_ = self._classes.of(owner)
        if name not in class_.methods:
            class_.methods.append(name)
            importer = FunctionImporter(self._module, self._classes, self._constants)
            importer.add(f"{class_.name}.{name}", class_.instance._get_method(name).graph, public=False)
        return f"{class_.name}.{name}"

    def _fill(self, block: ir.Block, source: Any, caller: Frames, ending: str, types: Sequence[ir.Type]) -> None:
        self._values.update(zip((value.unique() for value in source.inputs()), block.arguments, strict=True))
        with ir.InsertionPoint(block):
            for node, frames in graphs.with_lines(source, caller):
                with locations.from_frames(frames):
                    results = self._node(node, frames)
                self._values.update(zip((value.unique() for value in node.outputs()), results, strict=True))
            create(ending, None, _widened([self._values[value.unique()] for value in source.outputs()], types))

    def _node(self, node: Any, frames: Frames) -> Sequence[ir.Value]:
        kind, types = node.kind(), self._types(node.outputs())
        operands = [self._values[value.unique()] for value in node.inputs()]
        if kind == "prim::Constant":
            return [self._constant(node.output())]
        if kind == "prim::If":
            op = ir.Operation.create("torch.prim.If", types, operands, regions=2)
            for region, block in zip(op.regions, node.blocks(), strict=True):
                self._fill(region.blocks.append(), block, frames, "torch.prim.If.yield", types)
            return op.results
        if kind == "prim::Loop":
            op = ir.Operation.create("torch.prim.Loop", types, operands[:2] + _widened(operands[2:], types), regions=1)
            block = op.regions[0].blocks.append(operands[0].type, *types)
            self._fill(block, next(node.blocks()), frames, "torch.prim.Loop.condition", [operands[1].type, *types])
            return op.results
        if kind == "prim::DictConstruct":
            return dialect.PrimDictConstructOp(types[0], operands[::2], operands[1::2]).results
        if kind == "prim::PythonOp":  # it is refused if it is reached, but a module as its argument would be at once
            operands = []
        if operands and self._classes.is_module(node.inputsAt(0).type()) and node.hasAttribute("name"):
            return self._on_module(node, operands, types)
        if kind in _DETAILS:
            return self._marked(_operator(_name(node), operands, types), _DETAILS[kind](node)).results
        return _in_dialect(_name(node), operands, types).results

    def _on_module(self, node: Any, operands: list[ir.Value], types: list[ir.Type]) -> Sequence[ir.Value]:
        owner, name = node.inputsAt(0).type(), node.s("name")
        if node.kind() == "prim::CallMethod":
            symbol = self.method(owner, name)
            callee = ir.SymbolTable(self._module.operation)[symbol].type
            return func.CallOp(callee.results, symbol, _widened(operands, callee.inputs)).results
        self._classes.attribute(owner, name, node.output().type() if types else None)
        return ir.Operation.create(f"torch.{_name(node)}", types, operands, {"name": ir.StringAttr.get(name)}).results

    def _constant(self, output: Any) -> ir.Value:
        value = None if output.type().kind() == "FunctionType" else output.toIValue()
        type_ = self._classes.type(output.type())
        # A traced number has the type of a tensor, but keeps the type promotion of a number.
        is_tensor = output.type().kind() == "TensorType"
        if is_literal(value) and not is_tensor and not isinstance(value, list | tuple | dict):
            return literal(value)
        if not is_literal(value) or not is_tensor:
            return self._marked(_operator("prim.Constant", [], [type_]), value).result
        shown = literal(torch.as_tensor(value))
        shown.set_type(type_)
        if not isinstance(value, torch.Tensor):
            value = Box(value)
        elif value.dim() == 0 and value.dtype is torch.int64:  # what saving makes of such a number
            value = Box(value.item(), value.dtype)
        return self._marked(shown.owner, value).result

    def _marked(self, op: ir.Operation, detail: Any) -> ir.Operation:
        op.attributes[CONSTANT] = integer(len(self._constants))
        self._constants.append(detail)
        return op

    def _types(self, values: Any) -> list[ir.Type]:
        return [self._classes.type(value.type()) for value in values]


def _name(node: Any) -> str:
    return f"{node.kind().replace('::', '.')}.{_overload(node.schema())}".removesuffix(".")


@cache
def _overload(schema: str) -> str:
    return schema.partition("(")[0].partition(".")[2]


def _in_dialect(name: str, operands: list[ir.Value], types: list[ir.Type]) -> ir.Operation:
    """The dialect lacks many ops, and some operands of those that it has."""
    if ir.Context.current.is_registered_operation(f"torch.{name}"):
        op = ir.Operation.create(f"torch.{name}", types, operands)
        try:
            op.verify()
            return op
        except ir.MLIRError:
            op.erase()
    return _operator(name, operands, types)


def _operator(name: str, operands: list[ir.Value], types: list[ir.Type]) -> ir.Operation:
    return ir.Operation.create("torch.operator", types, operands, {"name": ir.StringAttr.get(f"torch.{name}")})


def _widened(values: Sequence[ir.Value], types: Sequence[ir.Type]) -> list[ir.Value]:
    """TorchScript passes a subtype where MLIR wants the very type."""
    pairs = zip(values, types, strict=True)
    return [x if x.type == type_ else _in_dialect("derefine", [x], [type_]).result for x, type_ in pairs]
