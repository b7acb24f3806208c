"""Bessel functions of order 0 and 1, and Airy's: a power series near zero, and Hankel's expansion far from it."""

import math
from functools import partial

from confluir import dtypes
from confluir.ir.ops import arange, isinf, where
from confluir.ir.tensor import Tensor, emit
from confluir.lowering.registry import rule
from confluir.lowering.rules.special.series import in_f64, polynomial

_EULER = 0.5772156649015329
_TERMS = 40
_FAR_WAVE = 13  # here the series has lost as many digits to cancellation as the expansion lacks
_FAR_GROWTH = 20
_FAR_DECAY = 2
_NODES, _SPACING = 22, 0.3


def _series(order: int, x: Tensor, sign: int, *, logarithmic: bool = False) -> Tensor:
    """The series of J (`sign` is -1) or I; or the one that Y and K add to a logarithm times that."""

    def digamma(n: int) -> float:
        return sum(1 / k for k in range(1, n)) - _EULER

    weights = [digamma(k + 1) + digamma(k + order + 1) if logarithmic else 1 for k in range(_TERMS)]
    terms = [sign**k * weight / (math.factorial(k) * math.factorial(k + order)) for k, weight in enumerate(weights)]
    return polynomial(x * x / 4, terms) * (x / 2) ** order


def _hankel_terms(order: float) -> list[float]:
    factors = [(4 * order * order - (2 * k - 1) ** 2) / (8 * k) for k in range(1, 2 * _FAR_WAVE)]
    return [math.prod(factors[:k]) for k in range(2 * _FAR_WAVE)]


def _wave(order: float, x: Tensor, lag: float) -> Tensor:
    """About `cos(x - lag)`; the lag comes last, since a large `x` would swallow it."""
    terms, square = _hankel_terms(order), -1 / (x * x)
    cos, sin = x.cos() * math.cos(lag) + x.sin() * math.sin(lag), x.sin() * math.cos(lag) - x.cos() * math.sin(lag)
    return polynomial(square, terms[::2]) * cos - polynomial(square, terms[1::2]) / x * sin


def _with_parity(order: int, x: Tensor, value: Tensor) -> Tensor:
    return where(x < 0, -value, value) if order else value


def _first_kind(order: int, x: Tensor) -> Tensor:
    size = abs(x)
    far = _wave(order, size, (2 * order + 1) * math.pi / 4) * (size * (math.pi / 2)).rsqrt()
    return where(size < _FAR_WAVE, _series(order, x, -1), _with_parity(order, x, far))


def _second_kind(order: int, x: Tensor) -> Tensor:
    far = _wave(order, x, (2 * order + 3) * math.pi / 4) * (x * (math.pi / 2)).rsqrt()
    near = (x / 2).log() * 2 * _series(order, x, -1) - _series(order, x, -1, logarithmic=True) - 2 * order / x
    return where(x == 0, -math.inf, where(x < _FAR_WAVE, near / math.pi, far))


def _growing(order: int, scaled: bool, x: Tensor) -> Tensor:
    size = abs(x)
    near, far = _series(order, size, 1), polynomial(-1 / size, _hankel_terms(order)) * (size * 2 * math.pi).rsqrt()
    near, far = (near * (-size).exp(), far) if scaled else (near, far * size.exp())
    return _with_parity(order, x, where(size < _FAR_GROWTH, near, far))


def _scaled_decay(order: float, x: Tensor) -> Tensor:
    """`exp(x) * K(x)` as an integral against a Gaussian, on which the trapezoid rule converges geometrically."""
    numbers, x = arange(_NODES).to(dtypes.float64), x.unsqueeze(-1)
    square = (numbers * _SPACING) ** 2
    weights = (-square).exp() * _SPACING * where(numbers == 0, 1, 2)
    if order:
        cosh = square / x + 1
        weights = weights * (cosh if order == 1 else emit("cosh", emit("acosh", cosh) * order))
    return (weights * (x * 2 + square).rsqrt()).sum(-1)


def _decaying(order: int, scaled: bool, x: Tensor) -> Tensor:
    near = _series(order, x, 1, logarithmic=True) / 2 - (x / 2).log() * _series(order, x, 1)
    near, far = 1 / x - near if order else near, _scaled_decay(order, x)
    near, far = (near * x.exp(), far) if scaled else (near, far * (-x).exp())
    return where(x == 0, math.inf, where(x < _FAR_DECAY, near, far))


for _order in (0, 1):
    rule(f"aten.special_bessel_j{_order}")(in_f64(partial(_first_kind, _order)))
    rule(f"aten.special_bessel_y{_order}")(in_f64(partial(_second_kind, _order)))
    _growth = in_f64(partial(_growing, _order, False))
    rule(f"aten.special_modified_bessel_i{_order}", "aten.special_i1" if _order else "aten.i0")(_growth)
    rule(f"aten.special_i{_order}e")(in_f64(partial(_growing, _order, True)))
    rule(f"aten.special_modified_bessel_k{_order}")(in_f64(partial(_decaying, _order, False)))
    rule(f"aten.special_scaled_modified_bessel_k{_order}")(in_f64(partial(_decaying, _order, True)))


@rule("aten.special_spherical_bessel_j0")
@in_f64
def spherical_j0(x: Tensor) -> Tensor:
    return where(x == 0, 1, (x.sin() / x).where(~isinf(x), 0))


@rule("aten.special_airy_ai")
@in_f64
def airy(x: Tensor) -> Tensor:
    def solution(power: int) -> Tensor:
        """Of `y'' = x * y`, starting with `x ** power`."""
        factors = [1 / ((3 * k + power) * (3 * k + power - 1)) for k in range(1, _TERMS)]
        return polynomial(x**3, [math.prod(factors[:k]) for k in range(_TERMS)]) * x**power

    near = solution(0) / (3 ** (2 / 3) * math.gamma(2 / 3)) - solution(1) / (3 ** (1 / 3) * math.gamma(1 / 3))
    root = abs(x).sqrt()
    phase = root**3 * (2 / 3)
    left = _wave(1 / 3, phase, math.pi / 4) * (root * math.pi).rsqrt()
    right = _scaled_decay(1 / 3, phase) * (-phase).exp() * root / (math.pi * math.sqrt(3))
    return where(x < 0, near.where(phase < _FAR_WAVE, left), near.where(phase < _FAR_DECAY, right))
