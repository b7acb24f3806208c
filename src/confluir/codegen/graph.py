"""The program as tensors that are each defined by one expression."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from confluir.codegen.expr import Access, Expr, constant, loads, walk
from confluir.codegen.rewriting import instantiate
from confluir.dtypes import DType
from confluir.formula import Formula, Size, Symbol, loop_variable, product, row_major_strides, symbols

_MAX_INLINED_OPS = 12
_serials = itertools.count()


@dataclass(eq=False, repr=False)
class Node:
    shape: tuple[Size, ...]
    dtype: DType
    location: str
    index: tuple[Size, ...] = ()  # a loop variable for each dimension, or 0 where the size is 1
    expr: Expr | None = None  # None for arguments, and for the results of plain loops
    producer: PlainLoops | None = None
    slot: int | None = None  # its position among the function's arguments and results
    frozen: bool = False  # whether it depends on weights alone
    strides: tuple[Size, ...] | None = None  # set in advance where the layout is not ours to choose
    rows: frozenset[Symbol] = frozenset()  # variables that must be the outer loops, for fused reductions
    serial: int = field(default_factory=lambda: next(_serials))

    def __repr__(self) -> str:
        return f"t{self.serial}"

    @property
    def numel(self) -> Size:
        return product(self.shape)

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
        if self.expr is not None and self.strides is None and _is_free(self.expr):
            return instantiate(self.expr, self.values_at(index))
        return self.load(index)


@dataclass(eq=False)
class PlainLoops:
    """An op that is left to upstream's bufferization and loop lowering."""

    op: Any
    values: list[Any]  # the SSA value behind each of `inputs`
    inputs: list[Node]
    outputs: list[Node]
    starts: list[int | None]  # for each output, the operand that it starts as a copy of
    checked_inputs: tuple[int, ...] = ()


def define(shape: Sequence[Size], location: str, element: Callable[[tuple[Size, ...]], Expr]) -> Node:
    index = fresh_index(shape)
    expr = element(index)
    node = Node(tuple(shape), expr.dtype, location, index, expr)
    is_static = not any(map(symbols, shape)) and all(symbol.varies for symbol in expr.free)
    node.frozen = is_static and all(source.frozen for source in node.sources)
    return node


def dense_copy(node: Node) -> Node:
    copy = define(node.shape, node.location, node.at)
    copy.strides = row_major_strides(node.shape)
    return copy


def fresh_index(shape: Sequence[Size]) -> tuple[Size, ...]:
    return tuple(0 if size in (0, 1) else loop_variable(size).formula for size in shape)


def variables_of(index: Iterable[Size]) -> list[Symbol]:
    return [entry.atom for entry in index if isinstance(entry, Formula) and isinstance(entry.atom, Symbol)]


def reachable(results: Iterable[Node]) -> list[Node]:
    """These nodes and all that they read, producers first."""
    found, stack = set(), list(results)
    while stack:
        if (node := stack.pop()) not in found:
            found.add(node)
            stack += node.sources
    return sorted(found, key=lambda node: node.serial)


def is_expensive(expr: Expr) -> bool:
    return expr.op.startswith(("math.", "arith.div", "arith.rem")) or expr.op == "reduce"


def _is_free(root: Expr) -> bool:
    if root.op == "load":
        return not root.children
    parts = list(itertools.islice(walk(root), _MAX_INLINED_OPS + 1))
    return len(parts) <= _MAX_INLINED_OPS and not any(p.op in ("load", "check") or is_expensive(p) for p in parts)
