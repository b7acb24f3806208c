"""Transcendental functions for f32, in straight-line vector code. `tools/fit_approximations.py` gives the tables."""

import math
from collections.abc import Callable, Sequence

from confluir.codegen.graph.ops import Op
from confluir.codegen.isa import Intrinsic
from confluir.codegen.llvm.builder import Value
from confluir.dtypes import float32, float64, int32, int64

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
# (sin(r) - r) / r**3 in r**2, for |r| <= pi/2
_SINE = (-0.166666667, 0.00833333275, -0.000198410827, 2.75362108e-06, -2.40750032e-08)
# tanh(x) / x in x**2, for |x| <= 1
_TANH = (0.99999995, -0.333328392, 0.133252041, -0.0534570296, 0.0202899797, -0.00620337796, 0.00104102211)
# erf(x) / x in x**2, for |x| <= 1
_ERF = (1.12837912, -0.376123262, 0.112801801, -0.0267113114, 0.00491755144, -0.000563142188)
# The fourth root of erfc(1 + t), for t up to 3
_ERFC = (
    0.629769544,
    -0.415488609,
    0.00437054891,
    0.0505610517,
    -0.00310132751,
    -0.00630930175,
    0.00188876425,
    -0.000168670891,
)

# ln 2 in two parts, the first so short that its product with an exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
_MANTISSA_BITS, _BIAS = 23, 127
_LOW_BITS = 1.5 * 2**_MANTISSA_BITS  # adding this leaves the nearest integer in the low bits
_ROUNDER = _LOW_BITS + 2 * _BIAS
_HEADROOM = 64
_SQRT_HALF_BITS = 0x3F3504F3
_SQRT_HALF_BITS_64 = 0x3FE6A09E667F3BCD
_PI_HIGH = 3.141592651605606  # pi in two parts, likewise
_PI_LOW = 1.984187159361081e-09
_LARGEST_ANGLE = 2.0**20


def exp(x: Value) -> Value:
    # At the lower bound the power of two is an exact zero: underflow is slow on some CPUs, and masks are full of -inf.
    x = x.minimum(89).maximum(-2 * _BIAS * math.log(2))
    rounded = x.multiply_add(math.log2(math.e), _ROUNDER)
    power = rounded - _ROUNDER
    return _exp_times_power_of_two(power.multiply_add(-_LN2_LOW, power.multiply_add(-_LN2_HIGH, x)), rounded)


def exp_of_nonpositive(x: Value) -> Value:
    """For softmax. One power of two spans the range, if the polynomial is scaled down by as much as that is raised."""
    bias = _BIAS + _HEADROOM
    x = x.maximum(-bias * math.log(2))
    rounded = x.multiply_add(math.log2(math.e), _LOW_BITS + bias)
    rest = (rounded - (_LOW_BITS + bias)).multiply_add(-math.log(2), x)
    mantissa = _polynomial(rest, [coefficient / 2**_HEADROOM for coefficient in (1, 1, *_EXP)])
    return mantissa * _power_of_two(rounded.convert("bitcast", int32))


def exp2(x: Value) -> Value:
    x = x.minimum(129).maximum(-2 * _BIAS)
    rounded = x + _ROUNDER
    return _exp_times_power_of_two((x - (rounded - _ROUNDER)) * math.log(2), rounded)


def _exp_times_power_of_two(small: Value, rounded: Value) -> Value:
    mantissa = _polynomial(small, (1, 1, *_EXP))
    isa = small.code.isa
    if isa.scale and small.width and small.width % isa.lanes(float32) == 0:
        return _scale(isa.scale, (rounded < _ROUNDER - 150).select(0, mantissa), rounded - _ROUNDER)
    return _times_power_of_two(mantissa, rounded.convert("bitcast", int32))


def _times_power_of_two(mantissa: Value, twice_biased: Value) -> Value:
    """In two steps, since the power itself may be out of range where the result is not."""
    half = twice_biased >> 1
    return mantissa * _power_of_two(half) * _power_of_two(twice_biased - half)


def _power_of_two(biased: Value) -> Value:
    """Only the low nine bits count."""
    return (biased << _MANTISSA_BITS).convert("bitcast", float32)


def _scale(instruction: Intrinsic, mantissa: Value, power: Value) -> Value:
    """`mantissa * 2**power`, a register at a time."""
    if mantissa.width == mantissa.code.isa.lanes(float32):
        return mantissa.code.call_intrinsic(instruction, [mantissa, power], like=mantissa)
    halves = range(mantissa.width // 2), range(mantissa.width // 2, mantissa.width)
    low, high = (_scale(instruction, mantissa.shuffle(mantissa, half), power.shuffle(power, half)) for half in halves)
    return low.shuffle(high, range(mantissa.width))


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
    size = x.apply("math.absf").minimum(10)
    rounded = size.multiply_add(2 * math.log2(math.e), _ROUNDER)
    growth = _exp_times_power_of_two((rounded - _ROUNDER).multiply_add(-math.log(2), size + size), rounded)
    return _saturating(x, _TANH, x.like(2) / (growth + 1))


def erf(x: Value) -> Value:
    root = _polynomial((x.apply("math.absf") - 1).minimum(3), _ERFC)
    root *= root
    return _saturating(x, _ERF, root * root)


def _saturating(x: Value, middle: Sequence[float], gap: Value) -> Value:
    """An odd function that nears 1. Its tails come from their `gap` to 1, since that is all that GELU keeps of one."""
    square = x * x
    return (square > 1).select((x.like(1) - gap).apply("math.copysign", x), x * _polynomial(square, middle))


def log1p(x: Value) -> Value:
    # The ratio makes up for what adding 1 rounds away.
    whole = x + 1
    return ((whole == 1) | (x == math.inf)).select(x, log(whole) * (x / (whole - 1)))


def expm1(x: Value) -> Value:
    near_zero = (x * x).multiply_add(_polynomial(x, _EXP), x)
    return (x == 0).select(x, (x.apply("math.absf") < math.log(2) / 2).select(near_zero, exp(x) - 1))


def _sine(x: Value, quarter_turns: int) -> Value:
    """The argument is reduced in f64, which keeps enough bits up to `_LARGEST_ANGLE`."""
    wide = x.convert("extf", float64)
    halves = (wide.multiply_add(1 / math.pi, quarter_turns / 2)).apply("math.roundeven")
    turns = halves - quarter_turns / 2
    rest = turns.multiply_add(-_PI_LOW, turns.multiply_add(-_PI_HIGH, wide)).convert("truncf", float32)
    sign = halves.convert("fptosi", int32) << 31
    sine = (rest * rest * rest).multiply_add(_polynomial(rest * rest, _SINE), rest)
    result = (sine.convert("bitcast", int32) ^ sign).convert("bitcast", float32)
    return result if quarter_turns else (x == 0).select(x, result)


def power(base: Value, exponent: Value) -> Value:
    """For a finite base that is not negative. The logarithm is in f64, since its error is multiplied."""
    bits = base.convert("extf", float64).convert("bitcast", int64)
    twos = (bits - _SQRT_HALF_BITS_64) >> 52
    mantissa = (bits - (twos << 52)).convert("bitcast", float64)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = _polynomial(ratio * ratio, [2 / math.log(2) / odd for odd in range(1, 13, 2)])
    log2 = ratio.multiply_add(series, twos.convert("trunci", int32).convert("sitofp", float64))
    wanted = (log2 * exponent.convert("extf", float64)).minimum(130).maximum(-152)
    whole = wanted.apply("math.roundeven")
    fraction = _polynomial(((wanted - whole) * math.log(2)).convert("truncf", float32), (1, 1, *_EXP))
    return _times_power_of_two(fraction, whole.convert("fptosi", int32) + 2 * _BIAS)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.multiply_add(x, coefficient)
    return total


def _is_small_angle(x: Value) -> Value:
    return x.apply("math.absf") < _LARGEST_ANGLE


def _is_plain_power(base: Value, exponent: Value) -> Value:
    # Zero counts as 2**-1023, which gives the right answer only if the exponent is not close to zero.
    size = exponent.apply("math.absf")
    is_zero = (base.convert("bitcast", int32) == 0) & (size >= 0.25)
    return ((base > 0) | is_zero) & (base < math.inf) & (size < math.inf)


APPROXIMATIONS: dict[Op, Callable[..., Value]] = {
    Op.EXP: exp,
    Op.EXP_OF_NONPOSITIVE: exp_of_nonpositive,
    Op.EXP2: exp2,
    Op.EXPM1: expm1,
    Op.LOG: log,
    Op.LOG1P: log1p,
    Op.TANH: tanh,
    Op.ERF: erf,
    Op.SIN: lambda x: _sine(x, 0),
    Op.COS: lambda x: _sine(x, 1),
    Op.POWF: power,
}
# The arguments that an approximation is good for, if not all. Any other goes to libm.
DOMAINS: dict[Op, Callable[..., Value]] = {
    Op.SIN: _is_small_angle,
    Op.COS: _is_small_angle,
    Op.POWF: _is_plain_power,
}
