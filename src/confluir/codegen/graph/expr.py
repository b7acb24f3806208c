"""Scalar expressions over loop variables: how one element of a tensor is computed.

Expressions are interned, so equal ones are the same object. Arithmetic keeps its MLIR name (`arith.addf`), and
integers are signless. The other ops are:

    constant   detail is the number
    index      detail is a formula
    holds      detail is a formula, and the result is whether it is nonnegative
    load       detail is an `Access`
    reduce     detail is a `Reduction`; args are the body
    when       like a select, but only the chosen side is evaluated, so the other may be out of bounds
    check      detail is a `Check`; args are a value, a condition, and perhaps an offender and a limit
    rounded    a product that must not become part of a fused multiply-add
    kept       args are a value and a place in which to store it on the way
    atomic     detail is the kind; args are a place, a value, an expected value and every loop variable
    given      detail is a name and variables: a value that an emitter supplies, such as an accumulator
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple
from weakref import WeakValueDictionary

from confluir import dtypes
from confluir.dtypes import DType
from confluir.formula import (
    Atom,
    Size,
    Symbol,
    atoms,
    extent,
    interval,
    is_nonnegative,
    maximum,
    symbols,
)

_RING = {"arith.addi": operator.add, "arith.subi": operator.sub, "arith.muli": operator.mul}


class Access(NamedTuple):
    buffer: Any
    indices: tuple[Size, ...]
    is_flat: bool = False  # after layout there is one index, the offset


class Reduction(NamedTuple):
    combine: str
    variables: tuple[Symbol, ...]


class Given(NamedTuple):
    name: str
    indices: tuple[Size, ...]


class Expr:
    __slots__ = ("__weakref__", "args", "detail", "dtype", "free", "op", "serial")
    _interned: ClassVar[WeakValueDictionary[tuple[Any, ...], Expr]] = WeakValueDictionary()
    _serials = itertools.count()

    op: str
    dtype: DType
    args: tuple[Expr, ...]
    detail: Any
    free: frozenset[Symbol]
    serial: int

    def __new__(cls, op: str, dtype: DType, args: tuple[Expr, ...] = (), detail: Any = None) -> Expr:
        key = op, dtype, args, repr(detail) if op == "constant" else detail  # NaN and -0.0 are their own keys
        if (known := cls._interned.get(key)) is not None:
            return known
        self = super().__new__(cls)
        self.op, self.dtype, self.args, self.detail, self.serial = op, dtype, args, detail, next(cls._serials)
        self.free = frozenset().union(*(arg.free for arg in args), *map(symbols, self.formulas))
        if op == "reduce":
            self.free = self.free.difference(detail.variables).union(*(symbols(extent(v)) for v in detail.variables))
        cls._interned[key] = self
        return self

    def __repr__(self) -> str:
        if self.op in ("constant", "index"):
            return str(self.detail)
        if self.op == "load":
            return f"{self.detail.buffer}{list(self.detail.indices)}"
        detail = [] if self.detail is None or self.op == "check" else [self.detail]
        return f"{self.op.rpartition('.')[2]}({', '.join(map(str, [*detail, *self.args]))})"

    @property
    def formulas(self) -> tuple[Size, ...]:
        if self.op in ("index", "holds"):
            return (self.detail,)
        return self.detail[1] if self.op in ("load", "given") else ()

    @property
    def loops(self) -> frozenset[Symbol]:
        return frozenset(symbol for symbol in self.free if symbol.varies)

    @property
    def children(self) -> tuple[Expr, ...]:
        hidden = (atom.value for size in self.formulas for atom in atoms(size) if isinstance(atom, Indirect))
        return (*self.args, *hidden)


class Indirect(Atom):
    """An index that is computed from data.

    It is clamped below `limit`, so that no load can leave its buffer. Without one, a condition has to see to that.
    """

    varies = True

    def __init__(self, value: Expr, limit: Size | None) -> None:
        self.value, self.limit = value, limit
        self.key, self.free = f"~~{value.serial:09}[{limit}]", value.free | symbols(0 if limit is None else limit)

    def __repr__(self) -> str:
        return f"<{self.value}>"

    def interval(self) -> tuple[float, float]:
        return (-math.inf, math.inf) if self.limit is None else (0, max(interval(self.limit)[1] - 1, 0))

    def extreme(self, upper: bool) -> Size | None:
        return None if self.limit is None else self.limit - 1 if upper else 0


def constant(value: float, dtype: DType) -> Expr:
    return Expr("constant", dtype, detail=float(value) if dtype.is_float else int(value))


def index(size: Size) -> Expr:
    return constant(size, dtypes.int64) if isinstance(size, int) else Expr("index", dtypes.int64, detail=size)


def holds(condition: Size) -> Expr:
    if is_nonnegative(condition) or is_nonnegative(-1 - condition):
        return constant(is_nonnegative(condition), dtypes.bool_)
    return Expr("holds", dtypes.bool_, detail=condition)


def within(index: Sequence[Size], shape: Sequence[Size]) -> Expr:
    inside = holds(0)
    for position, size in zip(index, shape, strict=True):
        inside = both(both(inside, holds(position)), holds(size - 1 - position))
    return inside


def when(condition: Expr, if_true: Expr, if_false: Expr) -> Expr:
    if condition.op == "constant":
        return if_true if condition.detail else if_false
    return if_true if if_true is if_false else Expr("when", if_true.dtype, (condition, if_true, if_false))


def both(a: Expr, b: Expr) -> Expr:
    if "constant" in (a.op, b.op):
        known, other = (a, b) if a.op == "constant" else (b, a)
        return other if known.detail else known
    return Expr("arith.andi", dtypes.bool_, (a, b))


def as_formula(value: Expr) -> Size | None:
    return value.detail if value.op in ("index", "constant") and value.dtype is dtypes.int64 else None


def as_index(value: Expr, limit: Size | None) -> Size:
    """`value` as a position below `limit`: its own formula if that stays in range, else clamped."""
    if limit is None:
        return _unclamped(value)
    formula = as_formula(value)
    if formula is not None and is_nonnegative(formula) and is_nonnegative(maximum(limit, 1) - 1 - formula):
        return formula
    return Indirect(value, limit).formula


def _unclamped(value: Expr) -> Size:
    """Sums and products stay visible, so that `start + i` still reads a contiguous vector when `start` is data."""
    if value.op in ("index", "constant"):
        return value.detail
    if value.dtype.bits >= 32 and value.op in _RING:
        return _RING[value.op](*map(_unclamped, value.args))
    if value.op == "arith.extsi" or (
        value.op == "arith.trunci" and value.dtype.bits == 32 and value.args[0].op == "index"
    ):
        return _unclamped(value.args[0])
    return Indirect(value if value.dtype is dtypes.int64 else Expr("arith.extsi", dtypes.int64, (value,)), None).formula


def walk(*roots: Expr) -> Iterator[Expr]:
    """Each distinct subexpression once, outermost first."""
    seen, stack = set(), list(reversed(roots))
    while stack:
        if (expr := stack.pop()) not in seen:
            seen.add(expr)
            yield expr
            stack += reversed(expr.children)


def loads(*roots: Expr) -> list[Expr]:
    return [expr for expr in walk(*roots) if expr.op == "load"]
