"""The logarithm of the gamma function, its derivatives, and Hurwitz's zeta function."""

import math

from confluir.ir.ops import arange, isinf, minimum, to_float, where, widen
from confluir.ir.tensor import Tensor, emit
from confluir.lowering.registry import rule
from confluir.lowering.rules.special.series import in_f64, polynomial

_SHIFT = 10  # the asymptotic series are accurate from here on
_LARGEST_FACTORIAL = 170
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B2, B4, ...


def _angle(x: Tensor) -> Tensor:
    """`pi * x`, less whole half turns, so that it is exactly zero at each integer."""
    return (x - emit("round", x)) * math.pi


@rule("aten.lgamma")
@in_f64
def lgamma(x: Tensor) -> Tensor:
    positive = where(x < 0, 1 - x, x)
    rising = minimum(positive, _SHIFT)
    product = rising
    for step in range(1, _SHIFT):
        product = product * (rising + step)
    z = where(positive < _SHIFT, positive + _SHIFT, positive)
    correction = polynomial(1 / (z * z), [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]) / z
    stirling = (z - 0.5) * z.log() - z + math.log(2 * math.pi) / 2 + correction
    value = where(positive < _SHIFT, stirling - abs(product).log(), stirling)
    value = where(x < 0, (math.pi / abs(_angle(x).sin())).log() - value, value)
    return where(isinf(x), math.inf, where((x == 1) | (x == 2), 0, value))


@rule("aten.digamma")
@in_f64
def digamma(x: Tensor) -> Tensor:
    positive = where(x < 0, 1 - x, x)
    z = positive + _SHIFT
    correction = polynomial(1 / (z * z), [0, *(b / (2 * k) for k, b in enumerate(_BERNOULLI, 1))])
    value = z.log() - 0.5 / z - correction - 1 / positive
    for step in range(1, _SHIFT):
        value = value - 1 / (positive + step)
    reflected = where(x == x.floor(), math.nan, value - math.pi / emit("tan", _angle(x)))
    return where(x < 0, reflected, value)


def _power_sum(s: Tensor, q: Tensor) -> Tensor:
    """The sum of `(q + k) ** -s` over all k from 0, for a positive `q`, by Euler and Maclaurin's formula."""
    head, z = ((q.unsqueeze(-1) + arange(_SHIFT)) ** -s.unsqueeze(-1)).sum(-1), q + _SHIFT
    term, total = s / z, z / (s - 1) + 0.5
    for k, b in enumerate(_BERNOULLI, 1):
        total = total + term * (b / math.factorial(2 * k))
        term = term * (s + (2 * k - 1)) / z * (s + 2 * k) / z
    scale = z**-s
    return head + (scale * total).where(scale != 0, 0)


@rule("aten.special_zeta", "aten.special_zeta.other_scalar", "aten.special_zeta.self_scalar")
@in_f64
def zeta(s: Tensor, q: Tensor) -> Tensor:
    fraction = q - q.floor()
    negative_terms = (_power_sum(s, 1 - fraction) - _power_sum(s, 1 - q)) * where(s % 2 == 1, -1, 1)
    value = _power_sum(s, fraction.where(q < 0, q)) + negative_terms.where(q < 0, 0)
    value = where(q <= 0, where(q == q.floor(), math.inf, value.where(s == s.floor(), math.nan)), value)
    is_undefined = (s < 1) | (q == math.inf) | (isinf(s) & (q > 1))  # as PyTorch has it
    return where(s == 1, math.inf, where(is_undefined, math.nan, value))


@rule("aten.polygamma")
def polygamma(order: int, x: Tensor) -> Tensor:
    if order == 0:
        return digamma(x)
    x = to_float(x)
    if order > 1:
        factorial = float(math.factorial(order)) if order <= _LARGEST_FACTORIAL else math.inf
        return (zeta(order + 1, widen(x)) * (factorial if order % 2 else -factorial)).to(x.dtype)
    # As in PyTorch the angle is rounded, so that the poles are large numbers and not infinities.
    value, sine = in_f64(_power_sum)(2, where(x < 0.5, 1 - widen(x), x)), (widen(x) * math.pi).sin()
    return where(x < 0.5, math.pi**2 / (sine * sine) - value, value).to(x.dtype)
