"""Reads a function in linalg on tensors as a graph of expressions, with every size as a formula."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch_mlir import ir

from confluir import dtypes
from confluir.codegen.graph import expr
from confluir.codegen.graph.expr import Expr
from confluir.codegen.graph.folding import as_condition
from confluir.codegen.graph.nodes import Node, PlainLoops, as_node, define, dense_copy, pinned_copy
from confluir.codegen.graph.producers import Require
from confluir.codegen.plan.offloading import read_provider_op
from confluir.codegen.read.control import CONTROL_OPS, ControlReader
from confluir.codegen.read.linalg import Generic
from confluir.codegen.read.memory import Buffer, MemoryReader
from confluir.codegen.read.scalars import ScalarReader, Unreadable
from confluir.codegen.read.tensors import TensorOp
from confluir.errors import CompileError, UnsupportedError
from confluir.formula import Size, is_nonnegative, row_major_strides, symbols
from confluir.ir import locations
from confluir.ir.context import captured_values, main_function, nested_ops
from confluir.ir.helion_dialects import READ_ONLY
from confluir.ir.types import is_tensor, read_tensor_type, scalar_dtype
from confluir.lowering.unit import Unit
from confluir.lowering.unsupported import Refusal, refuse
from confluir.runtime.abi import Check
from confluir.runtime.signature import Guard

_PLAIN_DIALECTS = ("arith.", "math.", "linalg.", "tensor.", "scf.", "affine.", "cf.assert", "tm_tensor.")


@dataclass(frozen=True)
class Graph:
    arguments: list[Node]
    results: list[Node]
    effects: list[Node]  # checks, stores and regions, which have to run even if nothing reads them
    guards: tuple[Guard, ...]


def read(unit: Unit, *, plain_loops: bool = False) -> Graph:
    """With `plain_loops` every op is left to upstream, which gives the reference that the emitters are tested on."""
    return Reader(plain_loops).function(unit)


class Reader:
    def __init__(self, plain_loops: bool) -> None:
        self._plain_loops = plain_loops
        self.values: dict[ir.Value, Any] = {}
        self._guards: dict[Size, Guard] = {}
        self.effects: list[Node] = []
        self.where = locations.UNKNOWN
        self._depth = 0
        self._control, self._memory = ControlReader(self), MemoryReader(self)

    def function(self, unit: Unit) -> Graph:
        function = main_function(unit.module)
        block = function.regions[0].blocks[0]
        varying = len(unit.arguments) - len(unit.weights)
        arguments = []
        for slot, (value, spec) in enumerate(zip(block.arguments, unit.arguments, strict=True)):
            node = Node(spec.shape, dtypes.lookup(spec.dtype.signless), spec.name, frozen=slot >= varying)
            node.slot, node.strides = slot - varying * node.frozen, spec.strides or row_major_strides(spec.shape)
            arguments.append(node)
            self.values[value] = node if spec.number is None else expr.index(spec.number)
            if isinstance(value.type, ir.MemRefType):
                self.values[value] = Buffer.whole(node, READ_ONLY in function.attributes["arg_attrs"][slot])

        *body, terminator = block.operations
        refusals = []
        for op in (view.operation for view in body):
            self.where = locations.describe(op.location)
            try:
                self._op(op)
            except UnsupportedError as error:
                refusals.append(Refusal(op.name, self.where, str(error)))
            except KeyError:
                if not refusals:  # otherwise the op merely follows a refused one
                    raise
        if refusals:
            raise refuse(refusals, "native code")

        results = [dense_copy(self.values[value]) for value in terminator.operands]
        for slot, node in enumerate(results, varying):
            node.slot, node.frozen = slot, False
        return Graph(arguments, results, self.effects, tuple(self._guards.values()))

    def nested(self, block: ir.Block) -> list[Node]:
        """Read the body of a region, and return its effects."""
        outer, self.effects, self._depth = self.effects, [], self._depth + 1
        *body, _ = block.operations
        try:
            for op in body:
                self.where = locations.describe(op.location)
                self._op(op.operation)
            return self.effects
        finally:
            self.effects, self._depth = outer, self._depth - 1

    def size(self, value: Expr) -> Size:
        return self._control.measure(value)

    def _op(self, op: ir.Operation) -> None:
        if read_provider_op(op, self):
            return None
        if self._memory.knows(op):
            return self._memory.read(op)
        if op.name == "tensor.insert_slice" and isinstance(self.values[op.operands[1]], Buffer):
            return self._memory.insert(op)
        if op.name in CONTROL_OPS and _works_on_tiles(op):
            return self._control.read(op)
        if op.name == "arith.index_cast" and isinstance(op.result.type, ir.IndexType):
            self.values[op.result] = expr.index(self.size(self.values[op.operands[0]]))
            return None
        try:
            if op.name == "linalg.generic":
                nodes = Generic(op, self.values, self.require, self.where).results()
            elif len(op.results) == 1 and is_tensor(op.result.type):
                shape, element = TensorOp(op, self.values, self.require, self.size).read()
                nodes = [define(shape, self.where, element)]
            else:
                return self._scalar(op)
        except Unreadable:
            return self._plain(op, None)
        for size in (size for node in nodes for size in node.shape if op.name in ("tensor.empty", "tensor.generate")):
            self.require(size, f"a size of {size} to be at least 0")
        if self._plain_loops and op.name not in ("arith.constant", "tensor.empty", "linalg.fill"):
            return self._plain(op, [node.shape for node in nodes])
        self.values.update(zip(op.results, nodes, strict=True))

    def _scalar(self, op: ir.Operation) -> None:
        reader = ScalarReader(self.values)
        reader.read(op)
        for check, (condition, *_) in reader.checks:
            if (formula := as_condition(condition)) is not None:
                self.require(formula, check.message)
            else:
                self.effects.append(pinned_copy(as_node(reader.checked(condition), self.where)))

    def require(self, condition: Size, message: str) -> None:
        if isinstance(condition, int) and condition < 0 and not self._depth:
            raise CompileError(f"expected {message}, at {self.where}")
        if is_nonnegative(condition):
            return
        if self._depth:
            self._control.add(Require([], [], condition, Check(f"expected {message}", self.where, (), False)))
        else:
            self._guards.setdefault(condition, Guard(condition, f"{message} (at {self.where})"))

    def _plain(self, op: ir.Operation, shapes: Sequence[tuple[Size, ...]] | None) -> None:
        for inner in nested_ops(op):
            if inner.name.startswith("ml_program."):
                raise UnsupportedError("random numbers are not supported")
            if not inner.name.startswith(_PLAIN_DIALECTS):
                raise UnsupportedError(f"the code generator does not know {inner.name}")
        values = [value for value in captured_values(op) if not is_scalar_constant(value)]
        inputs = [dense_copy(as_node(self.values[value], self.where)) for value in values]
        plain = PlainLoops(inputs, [], op, values, [])
        for number, value in enumerate(op.results):
            start = _start_operand(op, number) if is_tensor(value.type) else None
            sizes, dtype = read_tensor_type(value.type) if is_tensor(value.type) else ((), scalar_dtype(value.type))
            if not shapes and start is None and None in sizes:
                raise UnsupportedError("the size of its result depends on data")
            shape: Any = shapes[number] if shapes else sizes if start is None else self.values[op.operands[start]].shape
            node = Node(
                shape, dtypes.lookup(dtype.signless), self.where, producer=plain, strides=row_major_strides(shape)
            )
            plain.outputs.append(node)
            plain.starts.append(start)
            self.values[value] = node if is_tensor(value.type) else node.load(())
        if not plain.outputs:
            raise UnsupportedError("an op that only has side effects is not supported")
        is_frozen = all(x.frozen for x in inputs) and not any(symbols(n) for x in plain.outputs for n in x.shape)
        for node in plain.outputs:
            node.frozen = is_frozen


def _works_on_tiles(op: ir.Operation) -> bool:
    """A loop that computes scalars, or fills a tensor one element at a time, is better off as plain loops."""
    names = {inner.name for inner in nested_ops(op)}
    if any(name.startswith(("linalg.generic", "helion.", "bufferization.", "memref.")) for name in names):
        return True
    return "tensor.insert" not in names and all(isinstance(value.type, ir.ShapedType) for value in op.results)


def is_scalar_constant(value: ir.Value) -> bool:
    return (
        isinstance(value, ir.OpResult) and value.owner.operation.name == "arith.constant" and not is_tensor(value.type)
    )


def _start_operand(op: ir.Operation, result: int) -> int | None:
    """The operand that a destination-passing op updates to give this result."""
    if op.name in ("tensor.insert", "tensor.insert_slice"):
        return 1
    passes_destinations = op.name == "scf.for" or op.name.startswith(("linalg.", "tm_tensor."))
    return len(op.operands) - len(op.results) + result if passes_destinations else None
