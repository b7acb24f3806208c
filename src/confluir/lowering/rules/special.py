"""Special functions, from series and continued fractions evaluated in f64."""

import math
from collections.abc import Callable
from functools import wraps

from confluir import dtypes
from confluir.ir.ops import isinf, maximum, minimum, to_float, where
from confluir.ir.tensor import Tensor, emit, result_type
from confluir.lowering.registry import rule

_TAIL = 3.0  # from here on 1 - erf(x) has lost too many digits, and the continued fraction converges fast
_FRACTION_DEPTH = 24
_NEWTON_STEPS = 3
_SHIFT = 10  # the asymptotic series are accurate from here on
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B2, B4, ...


def _in_f64(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    @wraps(function)
    def converted(x: Tensor) -> Tensor:
        return function(x.to(dtypes.float64)).to(to_float(x).dtype)

    return converted


def _erfcx_tail(x: Tensor) -> Tensor:
    """Laplace's continued fraction."""
    fraction = x
    for level in range(_FRACTION_DEPTH, 0, -1):
        fraction = x + (level / 2) / fraction
    return (1 / math.sqrt(math.pi)) / fraction


@rule("aten.erfc")
@_in_f64
def erfc(x: Tensor) -> Tensor:
    return where(x < _TAIL, 1 - x.erf(), (-x * x).exp() * _erfcx_tail(x))


@rule("aten.special_erfcx")
@_in_f64
def erfcx(x: Tensor) -> Tensor:
    return where(x < _TAIL, (x * x).exp() * (1 - x.erf()), _erfcx_tail(x))


@rule("aten.erfinv")
@_in_f64
def erfinv(y: Tensor) -> Tensor:
    # Winitzki's estimate is good to two digits, and each of Newton's steps doubles that.
    size, shape = abs(y), 0.147
    logarithm = (-size).log1p() + size.log1p()
    middle = 2 / (math.pi * shape) + logarithm / 2
    root = (-logarithm / shape / ((middle * middle - logarithm / shape).sqrt() + middle)).sqrt()
    for _ in range(_NEWTON_STEPS):
        # Towards 1 the logarithm of erfc is the better conditioned equation.
        scaled = erfcx(root)
        near_one = (scaled.log() - root * root - (-size).log1p()) * scaled
        near_zero = (size - root.erf()) * (root * root).exp()
        root = root + where(size < 0.5, near_zero, near_one) * (math.sqrt(math.pi) / 2)
    root = where(size == 1, math.inf, root)
    return where(y < 0, -root, root)


def _series(x: Tensor, coefficients: list[float]) -> Tensor:
    """The sum of `coefficients[k] * x ** (k + 1)`."""
    total = x * coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = (total + coefficient) * x
    return total


def _angle(x: Tensor) -> Tensor:
    """`pi * x`, less whole half turns, so that it is exactly zero at each integer."""
    return (x - emit("round", x)) * math.pi


@rule("aten.lgamma")
@_in_f64
def lgamma(x: Tensor) -> Tensor:
    positive = where(x < 0, 1 - x, x)
    rising = minimum(positive, _SHIFT)
    product = rising
    for step in range(1, _SHIFT):
        product = product * (rising + step)
    z = where(positive < _SHIFT, positive + _SHIFT, positive)
    correction = z * _series(1 / (z * z), [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)])
    stirling = (z - 0.5) * z.log() - z + math.log(2 * math.pi) / 2 + correction
    value = where(positive < _SHIFT, stirling - abs(product).log(), stirling)
    value = where(x < 0, (math.pi / abs(_angle(x).sin())).log() - value, value)
    return where(isinf(x), math.inf, where((x == 1) | (x == 2), 0, value))


@rule("aten.digamma")
@_in_f64
def digamma(x: Tensor) -> Tensor:
    positive = where(x < 0, 1 - x, x)
    z = positive + _SHIFT
    value = z.log() - 0.5 / z - _series(1 / (z * z), [b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)]) - 1 / positive
    for step in range(1, _SHIFT):
        value = value - 1 / (positive + step)
    reflected = where(x == x.floor(), math.nan, value - math.pi / emit("tan", _angle(x)))
    return where(x < 0, reflected, value)


@rule("aten.i0")
@_in_f64
def bessel_i0(x: Tensor) -> Tensor:
    size = abs(x)
    power_series = _series(size * size / 4, [1 / math.factorial(k) ** 2 for k in range(1, 40)]) + 1
    terms = [math.prod(range(1, 2 * k, 2)) ** 2 / math.factorial(k) for k in range(1, 16)]
    asymptotic = (_series(1 / (size * 8), terms) + 1) * size.exp() / (size * 2 * math.pi).sqrt()
    return where(size < 20, power_series, asymptotic)


@rule("aten.hypot")
def hypot(a: Tensor, b: Tensor) -> Tensor:
    dtype = result_type(a, b)
    a, b = abs(a.to(dtype.wide)), abs(b.to(dtype.wide))
    # Squaring the ratio, not the sides, keeps this from overflowing.
    longer = maximum(a, b)
    ratio = where(longer == 0, 0, minimum(a, b) / longer)
    return where(isinf(a) | isinf(b), math.inf, longer * (ratio * ratio + 1).sqrt()).to(dtype)
