"""Arithmetic on Python numbers: folded if they are constants, formulas if they are sizes, else on rank-0 tensors."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from confluir import dtypes
from confluir.dtypes import DType
from confluir.formula import UNBOUNDED, Formula, Size, is_equal, is_nonnegative, is_unequal, maximum, minimum
from confluir.ir import control, ops, shapes
from confluir.ir.tensor import Number, Tensor, as_tensor, emit, number_dtype
from confluir.lowering.registry import rule


@dataclass(frozen=True, eq=False)
class Comparison(Number):
    """Of two sizes; it holds when `formula` is nonnegative."""

    formula: Size


def _tensors(operands: Any) -> list[Tensor]:
    return [as_tensor(operand, number_dtype(operand)) for operand in operands]


def _apply(function: Callable[..., Any], on_tensors: Callable[..., Tensor] | None, *operands: Any) -> Any:
    if all(isinstance(operand, int | float) for operand in operands):
        return function(*operands)
    return Number((on_tensors or function)(*_tensors(operands)))


def _on_sizes(function: Callable[..., Size], on_tensors: Callable[..., Tensor], *operands: Any) -> Any:
    if all(isinstance(operand, int | Formula) for operand in operands):
        return function(*operands)
    return Number(on_tensors(*_tensors(operands)))


def _dividing(function: Callable[..., Tensor], a: Tensor, b: Tensor) -> Tensor:
    control.check(b != 0, "division by zero")
    return function(a, b)


_ON_INTEGERS: dict[str, tuple[Any, Any]] = {
    "aten.add.int": (operator.add, operator.add),
    "aten.sub.int": (operator.sub, operator.sub),
    "aten.mul.int": (operator.mul, operator.mul),
    "aten.neg.int": (operator.neg, operator.neg),
    "aten.floordiv.int": (lambda a, b: a // shapes.divisor(b), partial(_dividing, operator.floordiv)),
    "aten.remainder.int": (lambda a, b: a % shapes.divisor(b), partial(_dividing, operator.mod)),
    "prim.min.int": (minimum, ops.minimum),
    "prim.max.int": (maximum, ops.maximum),
}
for _name, _functions in _ON_INTEGERS.items():
    rule(_name)(partial(_on_sizes, *_functions))

for _name in ("add", "sub", "mul"):
    rule(*(f"aten.{_name}{overload}" for overload in ("", ".float", ".float_int", ".int_float")))(
        partial(_apply, getattr(operator, _name), None)
    )
rule("aten.neg.float")(partial(_apply, operator.neg, None))
rule("prim.abs.Scalar")(partial(_apply, abs, None))
rule("aten.__and__.bool")(partial(_apply, operator.and_, None))
rule("aten.__or__.bool")(partial(_apply, operator.or_, None))
rule("aten.__not__")(partial(_apply, operator.not_, operator.invert))
rule("aten.div", "aten.div.int", "aten.div.float")(
    partial(_apply, operator.truediv, lambda a, b: _dividing(operator.truediv, a.to(dtypes.float64), b))
)
rule("aten.sqrt.int")(partial(_apply, lambda a: a**0.5, lambda a: a.to(dtypes.float64).sqrt()))
rule("aten.ceil.float")(partial(_apply, lambda a: -int(-a // 1), lambda a: emit("ceil", a).to(dtypes.int64)))

_MARGINS: dict[str, Callable[[Size, Size], Size]] = {
    "eq": is_equal,
    "ne": is_unequal,
    "ge": lambda a, b: a - b,
    "gt": lambda a, b: a - b - 1,
    "le": lambda a, b: b - a,
    "lt": lambda a, b: b - a - 1,
}


def _compare(name: str, a: Any, b: Any) -> Any:
    if not all(isinstance(operand, int | Formula) for operand in (a, b)):
        return _apply(getattr(operator, name), None, a, b)
    margin = _MARGINS[name](a, b)
    if is_nonnegative(margin) or is_nonnegative(-1 - margin):
        return is_nonnegative(margin)
    return Comparison(as_tensor(margin, dtypes.int64) >= 0, margin)


for _name in _MARGINS:
    rule(*(f"aten.{_name}.{overload}" for overload in ("int", "float", "float_int", "bool")))(partial(_compare, _name))


def _convert(kind: type, dtype: DType, x: Any) -> Any:
    if isinstance(x, int | float):
        return kind(x)
    if isinstance(x, Formula) and kind is not float:
        return x if kind is int else _compare("ne", x, 0)
    return Number(as_tensor(x, dtype).reshape([]))


rule("aten.Bool.Tensor", "aten.Bool.int", "aten.Bool.float")(partial(_convert, bool, dtypes.bool_))
rule(*(f"aten.Int{name}" for name in (".Tensor", ".Scalar", ".bool", ".float", "Implicit")))(
    partial(_convert, int, dtypes.int64)
)
rule("aten.Float.Tensor", "aten.Float.Scalar", "aten.FloatImplicit")(partial(_convert, float, dtypes.float64))
rule("aten.item", "aten._local_scalar_dense")(ops.item)


@rule("aten.size.int")
def size(x: Tensor, dim: int) -> Size:
    return x.shape[dim]


@rule("aten.numel")
def numel(x: Tensor) -> Size:
    return x.numel


@rule("aten.sym_constrain_range")
def constrain(value: Number | Size, low: int | None, high: Size | None) -> None:
    control.measure(value, UNBOUNDED if low is None else low, high)


@rule("aten._assert_scalar")
def assert_scalar(condition: Any, message: str) -> None:
    if isinstance(condition, Comparison):
        shapes.require(condition.formula, message)
    else:
        control.check(_convert(bool, dtypes.bool_, condition), message)


@rule("aten._assert_async", "aten._assert_async.msg")
def assert_tensor(condition: Tensor, message: str = "an assertion failed") -> None:
    control.check(condition, message)
