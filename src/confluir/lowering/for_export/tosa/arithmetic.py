"""Integers of 64 bits, shifts, quotients, remainders and powers."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from torch_mlir import ir

from confluir import dtypes
from confluir.ir.ops import where
from confluir.ir.tensor import Operand, Tensor, as_tensor, emit
from confluir.lowering.for_export import division, scans
from confluir.lowering.for_export.tosa.native import native

_QUOTIENT_BITS = 24  # past these, the last place of an f32 dividend is worth more than the divisor


def _exact_sum(name: str, a: Tensor, b: Tensor, *_: Any) -> Any:
    """Upstream adds and subtracts 64-bit integers in 32 bits."""
    return native(name, a, b) if a.dtype is dtypes.int64 else NotImplemented


def _negated(x: Tensor) -> Tensor:
    """Upstream cannot lower TOSA's op on 64-bit integers, and may garble its zero points beside a constant."""
    return x * -1 if x.dtype.is_float else 0 - x


def shifted_right(a: Tensor, count: Operand) -> Tensor:
    return native("arithmetic_right_shift", a, count, round=ir.BoolAttr.get(False))


def _shift(to_left: bool, a: Tensor, count: Tensor) -> Tensor:
    """TOSA leaves a shift by the width or more undefined."""
    is_inside = (count >= 0) & (count < a.dtype.bits)
    count = count.where(is_inside, a.dtype.bits - 1)
    return native("logical_left_shift", a, count).where(is_inside, 0) if to_left else shifted_right(a, count)


def _truncated(a: Tensor, b: Tensor) -> Tensor:
    if not a.dtype.is_float:
        return native("intdiv", a, b)
    # TOSA divides by multiplying with a reciprocal, which can leave 49 / 49 short of 1.
    rough = a / b
    refined = rough + (a - rough * b) / b
    return emit("trunc", refined.where(abs(refined) < math.inf, rough))


def _fmod(a: Tensor, b: Tensor) -> Tensor:
    """Of floats: long division in base 2, in which every subtraction is exact."""
    rest, unit = abs(a), abs(b)
    top = unit * 2.0**_QUOTIENT_BITS
    rough = rest - (rest / top).floor() * top
    rest = where(rest < top, rest, rough.where((rough >= 0) & (rough < top), 0))
    for bit in reversed(range(_QUOTIENT_BITS)):
        part = unit * 2.0**bit
        rest = where(rest >= part, rest - part, rest)
    return where((unit > 0) & (abs(a) < math.inf), where(a < 0, -rest, rest), math.nan)


def _power(base: Tensor, exponent: Operand) -> Any:
    """TOSA's is undefined for a negative base."""
    if not base.dtype.is_float:
        return NotImplemented
    exponent, size = as_tensor(exponent, base.dtype), abs(base)
    is_whole = exponent.floor() == exponent
    is_odd = is_whole & ((exponent * 0.5).floor() * 2 != exponent)
    result = native("pow", size, exponent).where((exponent != 0) & (size != 1), 1)
    result = where(is_odd & is_negative(base), -result, result)
    return result.where(is_whole | ~(base < 0) | (size == math.inf), math.nan)


def is_negative(x: Tensor) -> Tensor:
    """True for -0 too. TOSA cannot read the sign of a NaN."""
    return (x < 0) | (emit("reciprocal", x) < 0)


RULES: dict[str, Callable[..., Any]] = {
    **division.rules(_truncated),
    "add.Tensor": partial(_exact_sum, "add"),
    "sub.Tensor": partial(_exact_sum, "sub"),
    "neg": _negated,
    "bitwise_left_shift.Tensor": partial(_shift, True),
    "bitwise_right_shift.Tensor": partial(_shift, False),
    "fmod.Tensor": _fmod,
    "pow.Tensor_Tensor": _power,
    "pow.Tensor_Scalar": _power,
    "cumsum": partial(scans.scan, operator.add),
}
