"""exp, log, tanh and erf for f32, in straight-line vector code. `tools/fit_approximations.py` gives the tables."""

import math
from collections.abc import Callable, Sequence

from confluir.codegen.emit.code import Value
from confluir.dtypes import float32, int16, int32

# (exp(r) - 1 - r) / r**2, for |r| <= ln(2)/2
_EXP = (0.50000001, 0.166665189, 0.0416662062, 0.00836888101, 0.00139504726)
# (log(1 + f) - f) / f**2, for 1 + f between sqrt(1/2) and sqrt(2)
_LOG = (
    -0.499999901,
    0.333333084,
    -0.250014617,
    0.200029932,
    -0.166123258,
    0.141642153,
    -0.132009305,
    0.129988758,
    -0.078345618,
)
# f(x) / x as a ratio of polynomials in x**2, up to the point where f rounds to 1
_TANH = (
    (1.0, 0.133797198, 0.00349403671, 2.0583515e-05, 1.3319115e-08),
    (1.0, 0.46713035, 0.0258710815, 0.000328309629, 7.76203785e-07),
)
_ERF = (
    (1.12837915, 0.190406568, 0.0527487543, 0.00376562643, 0.000284883722, 2.05009599e-06),
    (1.0, 0.502076168, 0.114109169, 0.0149692347, 0.00116253931, 3.80918598e-05),
)

# ln 2 in two parts, the first so short that its product with an exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # adding this leaves the nearest integer in the low bits
_ROUNDER_BITS = 0x4B400000
_SQRT_HALF_BITS = 0x3F3504F3
_MANTISSA_BITS, _BIAS = 23, 127


def exp(x: Value) -> Value:
    # Results that round to zero skip the arithmetic: underflow is slow on some CPUs, and masks are full of -inf.
    vanishes = x < -103.98
    x = vanishes.select(0, x.minimum(89))
    rounded = x.multiply_add(math.log2(math.e), _ROUNDER)
    power = rounded - _ROUNDER
    rest = power.multiply_add(-_LN2_LOW, power.multiply_add(-_LN2_HIGH, x))
    mantissa = _polynomial(rest, (1, 1, *_EXP))
    if x.width and x.width % 16 == 0 and "avx512f" in x.code.target.features:
        return vanishes.select(0, _scale(mantissa, power))
    # Two factors, since 2**power itself may be out of range where the result is not.
    exponent = rounded.convert("bitcast", int32) - _ROUNDER_BITS
    first, second = (
        ((half + _BIAS) << _MANTISSA_BITS).convert("bitcast", float32)
        for half in (exponent >> 1, exponent - (exponent >> 1))
    )
    return vanishes.select(0, mantissa * first * second)


def _scale(mantissa: Value, power: Value) -> Value:
    """`mantissa * 2**power` by AVX-512's own instruction."""
    if mantissa.width > 16:
        halves = range(mantissa.width // 2), range(mantissa.width // 2, mantissa.width)
        low, high = (_scale(mantissa.shuffle(mantissa, half), power.shuffle(power, half)) for half in halves)
        return low.shuffle(high, range(mantissa.width))
    code = mantissa.code
    every_lane, current_rounding = code.constant(-1, int16), code.constant(4, int32)
    intrinsic = "llvm.x86.avx512.mask.scalef.ps.512"
    return code.call(intrinsic, mantissa, power, mantissa, every_lane, current_rounding, result=float32, width=16)


def log(x: Value) -> Value:
    is_subnormal = x < 2.0**-126
    bits = is_subnormal.select(x * 2.0**_MANTISSA_BITS, x).convert("bitcast", int32)
    exponent = (bits - _SQRT_HALF_BITS) >> _MANTISSA_BITS
    f = (bits - (exponent << _MANTISSA_BITS)).convert("bitcast", float32) - 1
    power = is_subnormal.select(exponent - _MANTISSA_BITS, exponent).convert("sitofp", float32)
    small = (f * f).multiply_add(_polynomial(f, _LOG), power * _LN2_LOW)
    result = power.multiply_add(_LN2_HIGH, small + f)
    return (x > 0).select((x < math.inf).select(result, x), (x == 0).select(x.like(-math.inf), math.nan))


def tanh(x: Value) -> Value:
    return _saturating(x, 9.02, *_TANH)


def erf(x: Value) -> Value:
    return _saturating(x, 3.92, *_ERF)


def _saturating(x: Value, limit: float, numerator: Sequence[float], denominator: Sequence[float]) -> Value:
    """An odd function that is exactly 1 from `limit` on, so that GELU of a large negative number is zero."""
    square = x * x
    ratio = x * _polynomial(square, numerator) / _polynomial(square, denominator)
    return (square >= limit * limit).select(x, ratio).minimum(1).maximum(-1)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.multiply_add(x, coefficient)
    return total


APPROXIMATIONS: dict[str, Callable[[Value], Value]] = {
    "math.exp": exp,
    "math.log": log,
    "math.tanh": tanh,
    "math.erf": erf,
}
