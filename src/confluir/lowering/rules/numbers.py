"""The dialect's ops on Python numbers and sizes."""

import math
import operator
from functools import partial
from typing import Any

from confluir.formula import UNBOUNDED, Size
from confluir.ir import control, ops
from confluir.ir.numbers import MARGINS, calculate
from confluir.ir.tensor import Number, Tensor
from confluir.lowering.registry import rule

_OPS_OF: dict[Any, list[str]] = {
    **{
        function: [f"aten.{function.__name__}{form}" for form in ("", ".int", ".float", ".float_int", ".int_float")]
        for function in (operator.add, operator.sub, operator.mul)
    },
    **{
        function: [f"aten.{function.__name__}.{form}" for form in ("int", "float", "float_int", "bool")]
        for function in MARGINS
    },
    operator.neg: ["aten.neg.int", "aten.neg.float"],
    operator.floordiv: ["aten.floordiv.int"],
    operator.mod: ["aten.remainder.int"],
    operator.abs: ["prim.abs.Scalar"],
    operator.and_: ["aten.__and__.bool"],
    operator.or_: ["aten.__or__.bool"],
    operator.not_: ["aten.__not__"],
    min: ["prim.min.int"],
    max: ["prim.max.int"],
    math.sqrt: ["aten.sqrt.int"],
    math.ceil: ["aten.ceil.float"],
}
for _function, _names in _OPS_OF.items():
    rule(*_names)(partial(calculate, _function, wraps=True))


@rule("aten.div", "aten.div.int", "aten.div.float")
def divide(a: Any, b: Any) -> Any:
    control.check(calculate(operator.ne, b, 0), "division by zero")
    return calculate(operator.truediv, a, b)


def _convert(kind: type, x: Any) -> Any:
    return calculate(kind, ops.item(x) if isinstance(x, Tensor) else x)


rule("aten.Bool.Tensor", "aten.Bool.int", "aten.Bool.float")(partial(_convert, bool))
rule(*(f"aten.Int{name}" for name in (".Tensor", ".Scalar", ".bool", ".float", "Implicit")))(partial(_convert, int))
rule("aten.Float.Tensor", "aten.Float.Scalar", "aten.FloatImplicit")(partial(_convert, float))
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


@rule("aten._assert_scalar", "aten._assert_async", "aten._assert_async.msg")
def assert_true(condition: Any, message: str = "an assertion failed") -> None:
    control.check(condition if isinstance(condition, Tensor | Number) else calculate(bool, condition), message)
