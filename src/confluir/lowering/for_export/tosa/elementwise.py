"""Functions of floats that TOSA lacks, or that upstream gets wrong near 0 and at infinity."""

import math
from collections.abc import Callable
from typing import Any

from confluir.errors import UnsupportedError
from confluir.ir.ops import maximum, where
from confluir.ir.tensor import Tensor, emit
from confluir.lowering.for_export.tosa.arithmetic import is_negative

_SQUARE_DWARFS_ONE = 2.0**28


def _expm1(x: Tensor) -> Tensor:
    """Upstream's `exp(x) - 1` cancels near 0."""
    half = (x * 0.5).tanh()
    return where(abs(x) < 1, 2 * half / (1 - half), x.exp() - 1)


def _log1p(x: Tensor) -> Tensor:
    """Near 0, the quotient makes up for the rounding of `1 + x`."""
    rounded = x + 1
    return where(rounded == 1, x, where(abs(x) < 1, rounded.log() * (x / (rounded - 1)), rounded.log()))


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    slope = where(abs(y) == abs(x), 1, abs(y / x)).where((y != 0) | (x != x), 0)
    angle = emit("atan", slope)
    angle = where(is_negative(x), math.pi - angle, angle)
    return where(is_negative(y), -angle, angle)


def _asinh(x: Tensor) -> Tensor:
    size = abs(x)
    near = (size + size * size / ((size * size + 1).sqrt() + 1)).log1p()
    result = where(size < _SQUARE_DWARFS_ONE, near, size.log() + math.log(2))
    return where(x < 0, -result, result)


def _acosh(x: Tensor) -> Tensor:
    near = (x - 1 + (x - 1).sqrt() * (x + 1).sqrt()).log1p()
    return where(x < _SQUARE_DWARFS_ONE, near, x.log() + math.log(2))


def _signbit(x: Tensor) -> Any:
    return is_negative(x) if x.dtype.is_float else NotImplemented


def _needs_bits(*_: Any) -> Any:
    raise UnsupportedError("TOSA cannot read the bits of a float")


RULES: dict[str, Callable[..., Any]] = {
    "expm1": _expm1,
    "log1p": _log1p,
    "relu": lambda x: maximum(x, 0),  # upstream clamps infinity to the largest finite value
    "sqrt": lambda x: emit("reciprocal", x.rsqrt()),  # upstream's power takes minus infinity to infinity
    "sinh": lambda x: (x.expm1() - (-x).expm1()) * 0.5,
    "cosh": lambda x: (x.exp() + (-x).exp()) * 0.5,
    "asin": lambda x: emit("atan", x * ((1 - x) * (1 + x)).rsqrt()),
    "acos": lambda x: emit("atan", ((1 - x) / (1 + x)).sqrt()) * 2,
    "atan2": _atan2,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": lambda x: (x.log1p() - (-x).log1p()) * 0.5,
}

# These come before the ordinary rules, which read the bits of a float.
WITHOUT_BITS: dict[str, Callable[..., Any]] = {
    "signbit": _signbit,
    "frexp.Tensor": _needs_bits,
    "hash_tensor": lambda x, *_: _needs_bits() if x.dtype.is_float else NotImplemented,
}
