"""The program as tensors that are each defined by one expression."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from confluir.codegen.graph.expr import Access, Expr, constant, loads, walk
from confluir.codegen.graph.rewriting import instantiate
from confluir.dtypes import DType
from confluir.formula import Formula, Operation, Size, Symbol, atoms, loop_variable, product, row_major_strides, symbols
from confluir.ir.context import nested_ops

_MAX_INLINED_OPS = 12
_MAX_DIVISIONS = 12
_INDEX_OPS = ("load", "index", "constant", "arith.addi", "arith.subi", "arith.muli", "arith.extsi", "arith.trunci")
_serials = itertools.count()


@dataclass(eq=False, repr=False)
class Node:
    shape: tuple[Size, ...]
    dtype: DType
    location: str
    index: tuple[Size, ...] = ()  # a loop variable for each dimension, or 0 where the size is 1
    expr: Expr | None = None  # None for arguments, and for the outputs of a producer
    producer: Producer | None = None
    slot: int | None = None  # its position among the function's arguments and results
    frozen: bool = False  # whether it depends on weights alone
    strides: tuple[Size, ...] | None = None  # set in advance where the layout is not ours to choose
    frame: tuple[Node, tuple[int, ...]] | None = None  # the padded tensor that it lies in, and where it starts there
    rows: frozenset[Symbol] = frozenset()  # variables that must be the outer loops, for fused reductions
    pinned: bool = False  # it has to be computed at its own place in the order, and only there
    is_store: bool = False  # it has no memory of its own, and writes to an argument
    serial: int = field(default_factory=lambda: next_serial())

    def __repr__(self) -> str:
        return f"t{self.serial}"

    @property
    def numel(self) -> Size:
        return product(self.shape)

    @property
    def stored_shape(self) -> tuple[Size, ...]:
        return self.shape if self.frame is None else self.frame[0].shape

    @property
    def nbytes(self) -> Size:
        return self.numel * max(self.dtype.bits // 8, 1)

    @property
    def variables(self) -> list[Symbol]:
        return variables_of(self.index)

    @property
    def sources(self) -> list[Node]:
        if self.producer is not None:
            return self.producer.inputs
        return list(dict.fromkeys(load.detail.buffer for load in loads(self.expr))) if self.expr else []

    def values_at(self, index: Sequence[Size]) -> dict[Symbol, Size]:
        pairs = zip(self.index, index, strict=True)
        return {variables_of([own])[0]: position for own, position in pairs if own != 0}

    def load(self, index: Sequence[Size]) -> Expr:
        positions = tuple(0 if size == 1 else position for size, position in zip(self.shape, index, strict=True))
        return Expr("load", self.dtype, detail=Access(self, positions))

    def at(self, index: Sequence[Size]) -> Expr:
        """One element. Views, constants and masks dissolve into their reader here, so they never become kernels."""
        if self.numel == 0:
            return constant(0, self.dtype)
        if self.expr is not None and self.strides is None and not self.pinned and _is_free(self.expr):
            return instantiate(self.expr, self.values_at(index))
        return self.load(index)


@dataclass(eq=False)
class Producer:
    """What computes tensors without an expression for them."""

    inputs: list[Node]
    outputs: list[Node]


@dataclass(eq=False)
class PlainLoops(Producer):
    """An op that is left to upstream's bufferization and loop lowering."""

    op: Any
    values: list[Any]  # the SSA value behind each of `inputs`
    starts: list[int | None]  # for each output, the operand that it starts as a copy of
    checked_inputs: tuple[int, ...] = ()

    def replaced_input(self, output: int) -> int | None:
        """The input that this output starts as, if the op has no other use for it, so that they can share memory."""
        if (start := self.starts[output]) is None:
            return None
        value = self.op.operands[start]
        uses = sum(operand == value for op in nested_ops(self.op) for operand in op.operands)
        return self.values.index(value) if uses == 1 else None


@dataclass(eq=False)
class ProviderCall(Producer):
    """A region that a vendor's library computes, on dense row-major tensors."""

    region: int
    has_own_memory: bool
    site: int = 0


def define(shape: Sequence[Size], location: str, element: Callable[[tuple[Size, ...]], Expr]) -> Node:
    index = fresh_index(shape)
    expr = element(index)
    node = Node(tuple(shape), expr.dtype, location, index, expr)
    is_static = not any(map(symbols, shape)) and all(symbol.varies for symbol in expr.free)
    node.frozen = is_static and all(source.frozen for source in node.sources)
    return node


def as_node(value: Node | Expr, location: str) -> Node:
    """A scalar as a rank-0 tensor."""
    return value if isinstance(value, Node) else define((), location, lambda _: value)


def dense_copy(node: Node) -> Node:
    copy = define(node.shape, node.location, node.at)
    copy.strides = row_major_strides(node.shape)
    return copy


def pinned_copy(node: Node) -> Node:
    copy = define(node.shape, node.location, node.at)
    copy.pinned, copy.frozen = True, False
    return copy


def next_serial() -> int:
    return next(_serials)


def fresh_index(shape: Sequence[Size]) -> tuple[Size, ...]:
    return tuple(0 if size in (0, 1) else loop_variable(size).formula for size in shape)


def variables_of(index: Iterable[Size]) -> list[Symbol]:
    return [entry.atom for entry in index if isinstance(entry, Formula) and isinstance(entry.atom, Symbol)]


def reachable(results: Iterable[Node], floor: int = 0) -> list[Node]:
    """These nodes and all that they read, producers first, without those that were made before `floor`."""
    found, stack = set(), list(results)
    while stack:
        if (node := stack.pop()) not in found and node.serial >= floor:
            found.add(node)
            stack += node.sources + (node.producer.outputs if node.producer else [])
    return sorted(found, key=lambda node: node.serial)


def is_expensive(expr: Expr) -> bool:
    return expr.op.startswith(("math.", "arith.div", "arith.rem")) or expr.op == "reduce"


def is_tangled(load: Expr) -> bool:
    """Reshapes between transposes multiply the divisions in an index; at some point a copy is cheaper."""
    return (
        sum(isinstance(atom, Operation) and atom.varies for size in load.formulas for atom in atoms(size))
        > _MAX_DIVISIONS
    )


def _is_free(root: Expr) -> bool:
    if root.op == "load":
        return not root.children and not is_tangled(root)
    parts = list(itertools.islice(walk(root), _MAX_INLINED_OPS + 1))
    if len(parts) > _MAX_INLINED_OPS or any(part.op == "check" or is_expensive(part) for part in parts):
        return False
    # Index arithmetic on a few loaded values is kept in sight too, where it can turn a gather into a plain load.
    read = [part for part in parts if part.op == "load"]
    is_index = root.dtype.is_integer and all(part.op in _INDEX_OPS for part in parts)
    return not read or (is_index and all(part.loops < root.loops and not part.children for part in read))
