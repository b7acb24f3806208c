"""Elementary functions of a complex f64 tensor, with C's branch cuts. The inverse ones follow Kahan's formulas."""

import math
from collections.abc import Callable

from confluir.ir.ops import isinf, where
from confluir.ir.tensor import Tensor, emit
from confluir.lowering.complex.value import Complex, conj

_SATURATED = 20  # from here on tanh is 1 to the last bit


def magnitude(z: Complex) -> Tensor:
    return emit("hypot", z.real, z.imag)


def angle(z: Complex) -> Tensor:
    return emit("atan2", z.imag, z.real)


def quotient(a: Complex, b: Complex) -> Complex:
    """Smith's method, which squares nothing."""
    is_flat = abs(b.real) >= abs(b.imag)
    large, small = where(is_flat, b.real, b.imag), where(is_flat, b.imag, b.real)
    ratio = (small / large).where(large != 0, 0)
    divisor = (large + small * ratio).where(large != 0, 0)
    top = where(is_flat, a.real + _times(ratio, a.imag), _times(ratio, a.real) + a.imag)
    bottom = where(is_flat, a.imag - _times(ratio, a.real), _times(ratio, a.imag) - a.real)
    return Complex(top / divisor, bottom / divisor)


def _times(factor: Tensor, other: Tensor) -> Tensor:
    """A factor of zero wins over an overflow."""
    return (factor * other).where((factor != 0) | ~isinf(other), factor)


def exp(z: Complex) -> Complex:
    size = z.real.exp()
    return Complex(size * z.imag.cos(), _times(z.imag.sin(), size))


def _expm1(z: Complex) -> Complex:
    return Complex(z.real.expm1() * z.imag.cos() - (z.imag / 2).sin() ** 2 * 2, exp(z).imag)


def log(z: Complex) -> Complex:
    return Complex(magnitude(z).log(), angle(z))


def _log1p(z: Complex) -> Complex:
    plain = log(Complex(z.real + 1, z.imag))
    near_zero = (z.real * (z.real + 2) + z.imag * z.imag).log1p() / 2
    return Complex(near_zero.where(magnitude(z) < 0.5, plain.real), plain.imag)


def sqrt(z: Complex) -> Complex:
    larger = (abs(z.real) / 2 + magnitude(z) / 2).sqrt()
    smaller = (abs(z.imag) / (larger * 2)).where(larger != 0, 0).where(~isinf(z.imag), math.inf)
    is_right = z.real >= 0
    return Complex(where(is_right, larger, smaller), emit("copysign.Tensor", where(is_right, smaller, larger), z.imag))


def _sinh(z: Complex) -> Complex:
    return Complex(emit("sinh", z.real) * z.imag.cos(), _times(z.imag.sin(), emit("cosh", z.real)))


def _cosh(z: Complex) -> Complex:
    return Complex(emit("cosh", z.real) * z.imag.cos(), _times(z.imag.sin(), emit("sinh", z.real)))


def _tanh(z: Complex) -> Complex:
    sinh, cos = emit("sinh", z.real), z.imag.cos()
    divisor = sinh * sinh + cos * cos
    first = where(abs(z.real) > _SATURATED, z.real.tanh(), sinh * emit("cosh", z.real) / divisor)
    return Complex(first, z.imag.sin() * cos / divisor)


def _roots_around_one(z: Complex) -> tuple[Complex, Complex]:
    return sqrt(Complex(1 - z.real, -z.imag)), sqrt(Complex(z.real + 1, z.imag))


def _asin(z: Complex) -> Complex:
    a, b = _roots_around_one(z)
    first = emit("atan2", z.real, a.real * b.real - a.imag * b.imag)
    return Complex(first, emit("asinh", a.real * b.imag - a.imag * b.real))


def _acos(z: Complex) -> Complex:
    a, b = _roots_around_one(z)
    return Complex(emit("atan2", a.real, b.real) * 2, emit("asinh", b.real * a.imag - b.imag * a.real))


def _acosh(z: Complex) -> Complex:
    turned = _acos(z)
    return Complex(abs(turned.imag), emit("copysign.Tensor", turned.real, z.imag))


def _atanh(z: Complex) -> Complex:
    above, below = _log1p(z), _log1p(z.map(Tensor.__neg__))
    return Complex((above.real - below.real) / 2, (above.imag - below.imag) / 2)


def _mirrored(function: Callable[[Complex], Complex]) -> Callable[[Complex], Complex]:
    """From a hyperbolic function that is odd to its circular twin, or back."""

    def twin(z: Complex) -> Complex:
        result = function(Complex(z.imag, z.real))
        return Complex(result.imag, result.real)

    return twin


UNARY: dict[str, Callable[[Complex], Tensor]] = {
    "exp": exp,
    "expm1": _expm1,
    "log": log,
    "log2": lambda z: log(z) / math.log(2),
    "log10": lambda z: log(z) / math.log(10),
    "log1p": _log1p,
    "sqrt": sqrt,
    "rsqrt": lambda z: 1 / sqrt(z),
    "reciprocal": lambda z: 1 / z,
    "sigmoid": lambda z: 1 / (exp(z.map(Tensor.__neg__)) + 1),
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": _mirrored(_sinh),
    "cos": lambda z: conj(_cosh(Complex(z.imag, z.real))),
    "tan": _mirrored(_tanh),
    "asin": _asin,
    "acos": _acos,
    "atan": _mirrored(_atanh),
    "asinh": _mirrored(_asin),
    "acosh": _acosh,
    "atanh": _atanh,
}
