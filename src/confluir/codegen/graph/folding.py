"""Builds arithmetic, folding integers into formulas so that sizes, masks and positions stay visible."""

import operator
from collections.abc import Callable
from typing import Any

from torch_mlir.dialects.arith import CmpIPredicate

from confluir import dtypes
from confluir.codegen.graph.expr import Expr, as_formula, both, constant, holds, index, when
from confluir.dtypes import DType
from confluir.formula import (
    Size,
    ceildiv,
    interval,
    is_equal,
    is_nonnegative,
    is_unequal,
    loop_symbols,
    maximum,
    minimum,
)

_SAFE = 1 << 62  # formulas do not wrap around, so values near the limit of i64 are left alone

_EXACT: dict[str, Callable[[Size, Size], Size]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.minsi": minimum,
    "arith.maxsi": maximum,
}
_FLOORING: dict[str, Callable[[Size, Size], Size]] = {"arith.floordivsi": operator.floordiv, "arith.ceildivsi": ceildiv}
_ON_NONNEGATIVE: dict[str, Callable[[Size, Size], Size]] = {
    **dict.fromkeys(("arith.divsi", "arith.divui"), operator.floordiv),
    **dict.fromkeys(("arith.remsi", "arith.remui"), operator.mod),
    "arith.ceildivui": ceildiv,
    "arith.minui": minimum,
    "arith.maxui": maximum,
}
_RELATIONS: dict[str, Callable[[Size, Size], Size]] = {
    "eq": is_equal,
    "ne": is_unequal,
    "lt": lambda a, b: b - a - 1,
    "le": lambda a, b: b - a,
    "gt": lambda a, b: a - b - 1,
    "ge": lambda a, b: a - b,
}


def apply(op: str, dtype: DType, args: tuple[Expr, ...], detail: Any = None) -> Expr:
    if op == "when":
        return when(*args)
    if op == "check" and args[1].op == "constant" and args[1].detail:
        return args[0]
    if op in ("arith.index_cast", "arith.index_castui"):
        widening = "arith.extsi" if op == "arith.index_cast" else "arith.extui"
        op = widening if dtype.bits > args[0].dtype.bits else "arith.trunci"
    if op in ("arith.trunci", "arith.bitcast") and dtype is args[0].dtype:
        return args[0]
    if op == "arith.select":
        return _select(*args) or Expr(op, dtype, args)
    if op in ("arith.extui", "arith.extsi", "arith.trunci"):
        return _conversion(op, dtype, args[0]) or Expr(op, dtype, args)
    if dtype is dtypes.bool_ and op in ("arith.andi", "arith.ori", "arith.xori"):
        return _logic(op, *args) or Expr(op, dtype, args)
    if len(args) == 2 and (a := as_formula(args[0])) is not None and (b := as_formula(args[1])) is not None:
        return _integers(op, a, b, detail) or Expr(op, dtype, args, detail)
    return Expr(op, dtype, args, detail)


def as_condition(value: Expr) -> Size | None:
    """A formula that is nonnegative exactly where `value` is true."""
    if value.op in ("holds", "constant"):
        return value.detail if value.op == "holds" else bool(value.detail) - 1
    if value.op not in ("arith.andi", "arith.ori", "arith.xori"):
        return None
    a, b = map(as_condition, value.args)
    if a is None or b is None:
        return None
    if value.op == "arith.xori":
        return maximum(minimum(a, -1 - b), minimum(-1 - a, b))
    return minimum(a, b) if value.op == "arith.andi" else maximum(a, b)


def _integers(op: str, a: Size, b: Size, predicate: int | None) -> Expr | None:
    if op == "arith.cmpi":
        name = CmpIPredicate(predicate).name
        if name.startswith("u") and not (is_nonnegative(a) and is_nonnegative(b)):
            return None
        result = holds(_RELATIONS[name[-2:]](a, b))
        return result if result.op == "constant" or (_is_safe(a) and _is_safe(b)) else None
    divides = op in _FLOORING or (op in _ON_NONNEGATIVE and is_nonnegative(a))
    if op in _EXACT or (divides and b != 0 and is_nonnegative(b) and not loop_symbols(b)):
        size = {**_EXACT, **_FLOORING, **_ON_NONNEGATIVE}[op](a, b)
        return index(size) if _is_safe(size) else None
    return None


def _is_safe(size: Size) -> bool:
    """An unbounded formula is made of sizes, which memory keeps small."""
    return all(abs(bound) < _SAFE or abs(bound) == float("inf") for bound in interval(size))


def _select(condition: Expr, if_true: Expr, if_false: Expr) -> Expr | None:
    if condition.op == "constant" or if_true is if_false:
        return when(condition, if_true, if_false)
    test, a, b = as_condition(condition), as_formula(if_true), as_formula(if_false)
    if test is None or a is None or b is None or not (_is_safe(a) and _is_safe(b)):
        return None
    if test in (a - b, a - b - 1):
        return index(maximum(a, b))
    if test in (b - a, b - a - 1):
        return index(minimum(a, b))
    return None if loop_symbols(test) else index(b + (a - b) * minimum(maximum(test + 1, 0), 1))


def _conversion(op: str, dtype: DType, value: Expr) -> Expr | None:
    if value.op == "constant" and value.dtype is not dtypes.bool_:
        number = value.detail % (1 << value.dtype.bits) if op == "arith.extui" else value.detail
        half = 1 << (dtype.bits - 1)
        return constant(number & 1 if dtype is dtypes.bool_ else (number + half) % (2 * half) - half, dtype)
    if value.op == "constant":
        return constant(value.detail if op == "arith.extui" else -value.detail, dtype)
    inner = value.args[0] if value.op == "arith.trunci" and op == "arith.extsi" else None
    if inner is not None and inner.dtype is dtype and (size := as_formula(inner)) is not None:
        fits = value.dtype.bits >= 32 and all(abs(end) < 1 << 31 for end in interval(size))
        return inner if fits else None
    return None


def _logic(op: str, a: Expr, b: Expr) -> Expr | None:
    if op == "arith.andi":
        return both(a, b)
    known, other = (a, b) if a.op == "constant" else (b, a)
    if known.op != "constant":
        return None
    if not known.detail or op == "arith.ori":
        return known if known.detail else other
    negated = as_condition(other) if other.op in ("holds", "constant") else None
    return None if negated is None else holds(-1 - negated)
