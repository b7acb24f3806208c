"""Orthogonal polynomials whose degree is data, by their three-term recurrences."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from confluir import dtypes
from confluir.ir import control, ops, shapes
from confluir.ir.ops import isnan, where
from confluir.ir.tensor import Operand, Tensor, as_tensor, emit, result_type
from confluir.lowering.registry import rule

# Takes k and the polynomials of degree k - 1 and k.
Recurrence = Callable[[Tensor, Tensor, Tensor], Tensor]
# For each kind: the polynomial of degree 1, the function of the angle, and what that adds to the degree.
_CHEBYSHEV: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor], float]] = {
    "t": (lambda x: x, Tensor.cos, 0),
    "u": (lambda x: x * 2, Tensor.sin, 1),
    "v": (lambda x: x * 2 - 1, Tensor.cos, 0.5),
    "w": (lambda x: x * 2 + 1, Tensor.sin, 0.5),
}


def _climb(first: Tensor, degree: Tensor, following: Recurrence) -> Tensor:
    """In the operands' own precision, so that it overflows where PyTorch does."""

    def step(number: Any, carried: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        (previous, current), k = carried, as_tensor(number, dtypes.int64) + 1
        is_open = (k < degree) & ~isnan(current)
        return is_open.sum() > 0, [current, following(k.to(first.dtype), previous, current).where(is_open, current)]

    return control.loop_while(True, step, [ops.full(first.shape, 1, first.dtype), first])[1]


def _chebyshev(kind: str, shifted: bool, x: Tensor, degree: Tensor) -> Tensor:
    first, wave, extra = _CHEBYSHEV[kind]
    x = x * 2 - 1 if shifted else x
    outside = _climb(first(x), degree.where(abs(x) > 1, 0), lambda _, previous, current: x * 2 * current - previous)
    angle, n = emit("acos", x.to(dtypes.float64)), degree.to(dtypes.float64)
    inside = wave((n + extra) * angle) / wave(angle * extra)
    if extra:  # the limit, at an end where the divisor vanishes
        limit = (n / extra + 1) * where((x < 0) & (degree % 2 == 1), -1, 1)
        inside = limit.where(abs(x) == 1 if kind == "u" else x == (-1 if kind == "v" else 1), inside)
    return inside.to(x.dtype).where(abs(x) <= 1, outside)


def _hermite(scale: int, x: Tensor, degree: Tensor) -> Tensor:
    is_given_up = degree > (512 if x.dtype is dtypes.float64 else 128)  # as PyTorch does
    value = _climb(x * scale, degree.where(~is_given_up, 0), lambda k, p, q: x * scale * q - k * scale * p)
    return value.where(~is_given_up, math.nan)


def _laguerre(x: Tensor, degree: Tensor) -> Tensor:
    return _climb(1 - x, degree.where(x != 0, 0), lambda k, p, q: ((k * 2 + (1 - x)) * q - k * p) / (k + 1))


def _legendre(x: Tensor, degree: Tensor) -> Tensor:
    value = _climb(x, degree.where(abs(x) != 1, 0), lambda k, p, q: ((k * 2 + 1) * x * q - k * p) / (k + 1))
    return value.where((abs(x) != 1) | (degree % 2 == 1), 1)


def _evaluate(family: Callable[[Tensor, Tensor], Tensor], x: Operand, n: Operand) -> Tensor:
    dtype = result_type(x, n, 1.0)
    points, count = as_tensor(x, dtype), as_tensor(n, dtype)
    degree = count.where(abs(count) < 2.0**63, -1).to(dtypes.int64)
    value = family(points.expand(shapes.broadcast(points.shape, count.shape)), degree)
    return value.where(degree > 0, (degree == 0).to(dtype))


_FAMILIES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    **{f"chebyshev_polynomial_{kind}": partial(_chebyshev, kind, False) for kind in _CHEBYSHEV},
    **{f"shifted_chebyshev_polynomial_{kind}": partial(_chebyshev, kind, True) for kind in _CHEBYSHEV},
    "hermite_polynomial_h": partial(_hermite, 2),
    "hermite_polynomial_he": partial(_hermite, 1),
    "laguerre_polynomial_l": _laguerre,
    "legendre_polynomial_p": _legendre,
}
for _name, _family in _FAMILIES.items():
    rule(*(f"aten.special_{_name}{overload}" for overload in ("", ".x_scalar", ".n_scalar")))(
        partial(_evaluate, _family)
    )
