"""The regularized incomplete gamma functions."""

import math
from functools import partial
from typing import Any

from confluir import dtypes
from confluir.ir import control, ops, shapes
from confluir.ir.ops import isinf, where
from confluir.ir.tensor import Tensor, as_tensor
from confluir.lowering.registry import rule
from confluir.lowering.rules.special.error_function import erfc
from confluir.lowering.rules.special.gamma import lgamma
from confluir.lowering.rules.special.series import in_f64, polynomial

_LARGE = 1e4  # the iterations take about ten times the root of `a` in steps, so Temme's expansion takes over here
_MAX_STEPS = 2000
_ROUNDING = 2.0**-51


def _smaller_tail(a: Tensor, x: Tensor, is_lower: Tensor, is_wanted: Tensor) -> Tensor:
    """The lower tail by its series, or the upper one by Lentz's evaluation of its continued fraction."""

    def step(number: Any, carried: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        (term, total, top, bottom, fraction), k = carried, as_tensor(number, dtypes.float64) + 1
        term, numerator, denominator = term * x / (a + k), k * (a - k), x - a + 1 + k * 2
        top, bottom = denominator + numerator / top, 1 / (denominator + numerator * bottom)
        change = where(is_lower, term / total, abs(top * bottom - 1))
        return ((change > _ROUNDING) & is_wanted).sum() > 0, [term, total + term, top, bottom, fraction * top * bottom]

    first = 1 / (x - a + 1)
    _, total, _, _, fraction = control.loop_while(
        True, step, [1 / a, 1 / a, ops.full(a.shape, math.inf, a.dtype), first, first], _MAX_STEPS
    )
    return where(is_lower, total, fraction) * (a * x.log() - x - lgamma(a)).exp()


def _temme(a: Tensor, x: Tensor, sign: int) -> Tensor:
    excess = (x - a) / a
    eta = ((excess - excess.log1p()) * 2).sqrt() * where(excess < 0, -1, 1)
    near = ops.clamp(eta, -1, 1)  # farther out, the exponential is zero
    series = (
        polynomial(near, [-1 / 3, 1 / 12, -2 / 135, 1 / 864, 1 / 2835]) + polynomial(near, [-1 / 540, -1 / 288]) / a
    )
    return (
        erfc(eta * (a / 2).sqrt() * sign) / 2 + (-a * eta * eta / 2).exp() * (a * 2 * math.pi).rsqrt() * series * sign
    )


def _tail(upper: bool, a: Tensor, x: Tensor) -> Tensor:
    a, x = (operand.expand(shapes.broadcast(a.shape, x.shape)) for operand in (a, x))
    is_lower = x < a + 1
    smaller = _smaller_tail(a, x, is_lower, (a > 0) & (a < _LARGE) & (x > 0) & ~isinf(x))
    value = where(a < _LARGE, where(is_lower == upper, 1 - smaller, smaller), _temme(a, x, 1 if upper else -1))
    value = where((a == 0) | isinf(x), int(not upper), where((x == 0) | isinf(a), int(upper), value))
    is_undefined = (a < 0) | (x < 0) | ((a == 0) & ~(x > 0)) | (isinf(a) & isinf(x))
    return value.where(~is_undefined, math.nan)


rule("aten.igamma")(in_f64(partial(_tail, False)))
rule("aten.igammac")(in_f64(partial(_tail, True)))
