"""Arithmetic, comparisons and conversions, with PyTorch's promotion and its edge cases."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

from confluir import dtypes
from confluir.dtypes import DType
from confluir.formula import Size
from confluir.ir.context import create
from confluir.ir.tensor import Operand, Tensor, TensorType, result_type
from confluir.ir.types import element_type
from confluir.lowering.linalg.loops import filled, tabulate
from confluir.lowering.linalg.scalar import Scalar
from confluir.lowering.registry import linalg_rule

_MAX_UNROLLED_EXPONENT = 1 << 16


def _map(function: Callable[..., Scalar], out: TensorType, *operands: Operand) -> Tensor:
    """Tensors are converted to the result's dtype and then widened; numbers go straight to the wide type."""
    wide = out.dtype.wide
    kinds = [out.dtype if isinstance(x, Tensor) and x.rank else wide for x in operands]
    return tabulate(
        out,
        lambda at, i: function(*(at.broadcast(x, i, kind).to(wide) for x, kind in zip(operands, kinds, strict=True))),
    )


def _elementwise(function: Callable[..., Scalar], *names: str) -> None:
    linalg_rule(*names)(partial(_map, function))


def _math(name: str) -> Callable[..., Scalar]:
    return lambda x, *others: x.apply(f"math.{name}", *others)


def _rounding(name: str) -> Callable[[Scalar], Scalar]:
    return lambda x: x.apply(f"math.{name}") if x.dtype.is_float else x


def _abs(x: Scalar) -> Scalar:
    return x.apply("math.absf") if x.dtype.is_float else x.maximum(-x) if x.dtype.is_signed else x


def _divisor(b: Scalar) -> Scalar:
    if not b.dtype.is_float:
        (b != 0).check("integer division by zero")
    return b


def _opposite_signs(remainder: Scalar, b: Scalar) -> Scalar:
    return (remainder != 0) & ((remainder < 0) ^ (b < 0))


def _remainder(a: Scalar, b: Scalar) -> Scalar:
    remainder = a.fmod(_divisor(b))
    return _opposite_signs(remainder, b).select(remainder + b, remainder)


def _floor_divide(a: Scalar, b: Scalar) -> Scalar:
    remainder = a.fmod(_divisor(b))
    quotient = (a - remainder) / b
    quotient = _opposite_signs(remainder, b).select(quotient - 1, quotient)
    if not a.dtype.is_float:
        return quotient
    # As in Python: floor(a / b) would be wrong where the division rounds up to a whole number.
    whole = quotient.apply("math.floor")
    whole = (quotient - whole > 0.5).select(whole + 1, whole)
    return (b == 0).select(a / b, (quotient == 0).select(a.like(0).apply("math.copysign", a / b), whole))


def _power(base: Scalar, exponent: Scalar) -> Scalar:
    if base.dtype.is_float:
        return base.apply("math.powf", exponent)
    # A negative power of an integer is 0, unless the base is 1 or -1.
    negative = exponent < 0
    power = base.to(dtypes.int64).apply("math.ipowi", negative.select(exponent & 1, exponent).to(dtypes.int64))
    return (negative & (_abs(base) != 1)).select(base.like(0), power.to(base.dtype))


def _constant_power(exponent: float, x: Scalar) -> Scalar:
    if exponent < 0:
        return x.like(1) / _constant_power(-exponent, x)
    if exponent in (0, 0.5, 1):
        return x if exponent == 1 else x.apply("math.sqrt") if exponent else x.like(1)
    half = _constant_power(exponent // 2, x)
    return half * half * x if exponent % 2 else half * half


def _shift(shift: Callable[[Scalar, Scalar], Scalar], a: Scalar, b: Scalar) -> Scalar:
    """Shifting by the width or more moves every bit out; LLVM leaves that undefined."""
    inside = (b >= 0) & (b < a.dtype.bits)
    return inside.select(shift(a, b & (a.dtype.bits - 1)), shift(shift(a, a.like(a.dtype.bits - 1)), a.like(1)))


for _name in ("exp", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "erf", "atan2"):
    _elementwise(_math(_name), _name)
for _name in ("sin", "cos", "tan"):
    for _variant in (_name, f"a{_name}", f"{_name}h", f"a{_name}h"):
        _elementwise(_math(_variant), _variant)
for _name in ("floor", "ceil", "trunc"):
    _elementwise(_rounding(_name), _name)
for _name in ("and", "or", "xor"):
    _elementwise(getattr(operator, f"__{_name}__"), f"bitwise_{_name}.Tensor")
_elementwise(_rounding("roundeven"), "round")
_elementwise(_abs, "abs")
_elementwise(operator.neg, "neg")
_elementwise(operator.invert, "bitwise_not")
_elementwise(lambda x: (x < 0).select(x.like(0), x), "relu")
_elementwise(lambda x: x.like(1) / x, "reciprocal")
_elementwise(lambda x: x.like(1) / ((-x).apply("math.exp") + 1), "sigmoid")
_elementwise(operator.mul, "mul.Tensor", "mul.Scalar")
_elementwise(operator.truediv, "div.Tensor", "div.Scalar")
_elementwise(_remainder, "remainder.Tensor", "remainder.Scalar")
_elementwise(lambda a, b: a.fmod(_divisor(b)), "fmod.Tensor", "fmod.Scalar")
_elementwise(Scalar.maximum, "maximum")
_elementwise(Scalar.minimum, "minimum")
_elementwise(_power, "pow.Tensor_Tensor")
_elementwise(partial(_shift, operator.lshift), "bitwise_left_shift.Tensor")
_elementwise(partial(_shift, operator.rshift), "bitwise_right_shift.Tensor")


def _scaled(function: Callable[..., Scalar], out: TensorType, a: Operand, b: Operand, alpha: Operand) -> Tensor:
    if isinstance(alpha, int | float) and alpha == 1:
        return _map(function, out, a, b)
    return _map(lambda x, y, scale: function(x, y * scale), out, a, b, alpha)


def _compare(function: Callable[..., Scalar], out: TensorType, a: Operand, b: Operand) -> Tensor:
    common = result_type(a, b)
    return tabulate(out, lambda at, i: function(at.broadcast(a, i, common), at.broadcast(b, i, common)))


for _name in ("add", "sub"):
    linalg_rule(f"{_name}.Tensor", f"{_name}.Scalar")(partial(_scaled, getattr(operator, _name)))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    linalg_rule(f"{_name}.Tensor", f"{_name}.Scalar")(partial(_compare, getattr(operator, _name)))


@linalg_rule("div.Tensor_mode", "div.Scalar_mode")
def rounded_division(out: TensorType, a: Tensor, b: Operand, mode: str) -> Tensor:
    return _map(_floor_divide if mode == "floor" else lambda x, y: _rounding("trunc")(x / _divisor(y)), out, a, b)


@linalg_rule("pow.Tensor_Scalar")
def power(out: TensorType, x: Tensor, exponent: Operand) -> Tensor:
    # These are the exponents for which PyTorch, too, avoids pow.
    if isinstance(exponent, int | float) and (
        exponent in (0, 0.5, 1, 2, 3, -0.5, -1, -2) if out.dtype.is_float else 0 <= exponent < _MAX_UNROLLED_EXPONENT
    ):
        return _map(partial(_constant_power, exponent), out, x)
    return _map(_power, out, x, exponent)


@linalg_rule("gelu")
def gelu(out: TensorType, x: Tensor, approximate: str) -> Tensor:
    if approximate == "tanh":
        scale = math.sqrt(2 / math.pi)
        return _map(lambda v: v * 0.5 * (((v + v * v * v * 0.044715) * scale).apply("math.tanh") + 1), out, x)
    return _map(lambda v: v * 0.5 * ((v * math.sqrt(0.5)).apply("math.erf") + 1), out, x)


@linalg_rule("where.self")
def where(out: TensorType, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return tabulate(
        out,
        lambda at, i: at.broadcast(condition, i, dtypes.bool_).select(*(at.broadcast(x, i, out.dtype) for x in (a, b))),
    )


@linalg_rule("to.dtype")
def convert(out: TensorType, x: Tensor, *_: Any) -> Tensor:
    return x if x.dtype is out.dtype else tabulate(out, lambda at, i: at.read(x, i))


@linalg_rule("view.dtype")
def reinterpret(out: TensorType, x: Tensor, _: int) -> Tensor:
    """Between types of different sizes, the last dimension holds the parts of an element, lowest first."""
    narrow, wide = sorted(max(dtype.bits, 8) for dtype in (x.dtype, out.dtype))
    count = wide // narrow

    def cast(value: Scalar, dtype: DType) -> Scalar:
        if dtypes.bool_ in (value.dtype, dtype):  # a byte in memory, but one bit here
            return value.to(dtype)
        return Scalar(create("arith.bitcast", element_type(dtype), [value.value]), dtype)

    def element(at: Any, i: Sequence[Size]) -> Scalar:
        if count == 1:
            return cast(at.read(x, i), out.dtype)
        part, whole = dtypes.lookup(f"uint{narrow}"), dtypes.lookup(f"uint{wide}")
        if x.dtype.bits == wide:
            bits = cast(at.read(x, [*i[:-1], i[-1] // count]), whole)
            return cast((bits >> at.integer(i[-1] % count * narrow).to(whole)).to(part), out.dtype)
        parts = [cast(at.read(x, [*i[:-1], i[-1] * count + n]), part).to(whole) << n * narrow for n in range(count)]
        return cast(reduce(operator.or_, parts), out.dtype)

    return tabulate(out, element)


@linalg_rule("full")
def full(out: TensorType, _: Any, value: Operand, *__: Any) -> Tensor:
    return filled(out, value)


@linalg_rule("arange")
def arange(out: TensorType, *_: Any) -> Tensor:
    return tabulate(out, lambda at, i: at.integer(i[0]))
