"""The program as tensors that are each defined by one expression."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from confluir.codegen.graph.expr import (
    Apply,
    Buffer,
    Checked,
    Constant,
    Expr,
    Index,
    Load,
    Opaque,
    applies,
    is_expensive,
    loads,
    walk,
)
from confluir.codegen.graph.folding import constant
from confluir.codegen.graph.ops import Op
from confluir.codegen.graph.rewriting import instantiate, variables_of
from confluir.codegen.graph.widening import narrowest
from confluir.dtypes import DType
from confluir.formula import Formula, Operation, Size, Symbol, atoms, loop_variable, product, row_major_strides, symbols

_MAX_INLINED_OPS = 12
_MAX_DIVISIONS = 12
_INDEX_OPS = (Op.ADDI, Op.SUBI, Op.MULI, Op.EXTSI, Op.TRUNCI)
_serials = itertools.count()


@dataclass(eq=False, repr=False)
class Node(Buffer):
    shape: tuple[Size, ...]
    dtype: DType
    location: str
    index: tuple[Size, ...] = ()  # a loop variable for each dimension, or 0 where the size is 1
    expr: Expr | None = None  # None for arguments, and for the outputs of a producer
    producer: Producer | None = None
    slot: int | None = None  # its position among the function's arguments and results
    frozen: bool = False  # whether it depends on weights alone
    strides: tuple[Size, ...] | None = None  # set in advance where the layout is not ours to choose
    frame: tuple[Node, tuple[Size, ...]] | None = None  # the larger tensor that it lies in, and where it starts
    rows: frozenset[Symbol] = frozenset()  # variables that must be the outer loops, for fused reductions
    pinned: bool = False  # it has to be computed at its own place in the order, and only there
    attends: bool = False  # it is one of the two products of attention with a single query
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
        return self.numel * self.dtype.itemsize

    @property
    def variables(self) -> list[Symbol]:
        return variables_of(self.index)

    @property
    def sources(self) -> list[Node]:
        if self.producer is not None:
            return self.producer.inputs
        return sources_of(self.expr) if self.expr else []

    def values_at(self, index: Sequence[Size]) -> dict[Symbol, Size]:
        pairs = zip(self.index, index, strict=True)
        return {
            own.atom: position for own, position in pairs if isinstance(own, Formula) and isinstance(own.atom, Symbol)
        }

    def load(self, index: Sequence[Size]) -> Load:
        positions = tuple(0 if size == 1 else position for size, position in zip(self.shape, index, strict=True))
        return Load(self.dtype, self, positions, False)

    def computed_at(self, index: Sequence[Size]) -> Expr:
        assert self.expr is not None
        return instantiate(self.expr, self.values_at(index))

    def at(self, index: Sequence[Size]) -> Expr:
        """One element. Views, constants, masks and widenings dissolve into their reader here, and are no kernels."""
        if 0 in self.shape:
            return constant(0, self.dtype)
        if self.expr is not None and self.strides is None and not self.pinned and _is_free(self.expr):
            return self.computed_at(index)
        return self.load(index)


@dataclass(eq=False)
class Producer:
    """What computes tensors without an expression for them."""

    inputs: list[Node]
    outputs: list[Node]


def source_of(load: Load) -> Node:
    assert isinstance(load.buffer, Node)
    return load.buffer


def sources_of(*exprs: Expr) -> list[Node]:
    return list(dict.fromkeys(map(source_of, loads(*exprs))))


def reads_only_weights(value: Expr) -> bool:
    return all(source.frozen for source in sources_of(value))


def is_precomputable(value: Expr) -> bool:
    """Whether it is plain arithmetic on constants and weights."""
    return all(
        isinstance(part, Apply | Constant) or (isinstance(part, Load) and source_of(part).frozen and not part.is_gather)
        for part in walk(value)
    )


def define(shape: Sequence[Size], location: str, element: Callable[[tuple[Size, ...]], Expr]) -> Node:
    index = fresh_index(shape)
    expr = element(index)
    node = Node(tuple(shape), expr.dtype, location, index, expr)
    is_static = not any(map(symbols, shape)) and all(symbol.varies for symbol in expr.free)
    node.frozen = is_static and reads_only_weights(expr)
    return node


def define_dense(shape: Sequence[Size], location: str, element: Callable[[tuple[Size, ...]], Expr]) -> Node:
    """A node that is stored, in row-major order."""
    node = define(shape, location, element)
    node.strides = row_major_strides(shape)
    return node


def as_node(value: Node | Expr, location: str) -> Node:
    """A scalar as a rank-0 tensor."""
    return value if isinstance(value, Node) else define((), location, lambda _: value)


def dense_copy(node: Node) -> Node:
    return define_dense(node.shape, node.location, node.at)


def pinned_copy(node: Node) -> Node:
    copy = define(node.shape, node.location, node.at)
    copy.pinned, copy.frozen = True, False
    return copy


def next_serial() -> int:
    return next(_serials)


def fresh_index(shape: Sequence[Size]) -> tuple[Size, ...]:
    return tuple(0 if size in (0, 1) else loop_variable(size).formula for size in shape)


def reachable(results: Iterable[Node], floor: int = 0) -> list[Node]:
    """These nodes and all that they read, producers first, without those that were made before `floor`."""
    found, stack = set(), list(results)
    while stack:
        if (node := stack.pop()) not in found and node.serial >= floor:
            found.add(node)
            stack += node.sources + (node.producer.outputs if node.producer else [])
    return sorted(found, key=lambda node: node.serial)


def has_too_many_divisions(load: Load) -> bool:
    """Reshapes between transposes multiply the divisions in an index; at some point a copy is cheaper."""
    divisions = sum(isinstance(atom, Operation) and atom.varies for size in load.indices for atom in atoms(size))
    return divisions > _MAX_DIVISIONS


def _is_free(root: Expr) -> bool:
    known = vars(root)  # each reader asks
    if "is_free" not in known:
        known["is_free"] = _costs_nothing(root)
    return known["is_free"]


def _costs_nothing(root: Expr) -> bool:
    if isinstance(stored := narrowest(root).expr, Load):
        return not stored.is_gather and not has_too_many_divisions(stored)
    parts = list(itertools.islice(walk(root), _MAX_INLINED_OPS + 1))
    if len(parts) > _MAX_INLINED_OPS or any(isinstance(part, Checked) or is_expensive(part) for part in parts):
        return False
    # Index arithmetic on a few loaded values is kept in sight too, where it can turn a gather into a plain load.
    read = [part for part in parts if isinstance(part, Load)]
    is_index = root.dtype.is_integer and all(
        isinstance(part, Load | Index | Constant | Opaque) or applies(part, *_INDEX_OPS) for part in parts
    )
    return not read or (is_index and all(load.loops < root.loops and not load.is_gather for load in read))
