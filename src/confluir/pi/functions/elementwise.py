"""Elementwise functions that are short expressions in others."""

import math
from typing import Any

from confluir import dtypes
from confluir.pi.core.arguments import require_tensor
from confluir.pi.core.errors import require
from confluir.pi.core.ops import aten
from confluir.pi.core.overloads import promoted, widened
from confluir.pi.core.symbolic import unwrap
from confluir.pi.core.tensor import Tensor
from confluir.pi.limits import finfo


def _narrowed(result: Tensor, *operands: Any) -> Tensor:
    return result.to(promoted(*operands, 1.0))


def square(input: Tensor) -> Tensor:
    return require_tensor(input) ** 2


def rsub(input: Tensor, other: Any, alpha: Any = 1) -> Tensor:
    return other.sub(input, alpha=alpha) if isinstance(other, Tensor) else aten.rsub(input, other, alpha)


def positive(input: Tensor) -> Tensor:
    return input


def frac(input: Tensor) -> Tensor:
    return input - input.trunc()


def deg2rad(input: Tensor) -> Tensor:
    return input * (math.pi / 180)


def rad2deg(input: Tensor) -> Tensor:
    return input * (180 / math.pi)


def sinc(input: Tensor) -> Tensor:
    angle = widened(input) * math.pi
    return _narrowed(aten.where(input == 0, 1, angle.sin() / angle), input)


def logit(input: Tensor, eps: float | None = None) -> Tensor:
    x = widened(input) if eps is None else widened(input).clamp(eps, 1 - eps)
    return _narrowed((x / (1 - x)).log(), input)


def xlogy(input: Any, other: Any) -> Tensor:
    dtype = promoted(input, other, 1.0)
    x, y = (v.to(dtype.wide) if isinstance(v, Tensor) else aten.full([], v, dtype=dtype.wide) for v in (input, other))
    return aten.where((x == 0) & ~y.isnan(), 0, x * y.log()).to(dtype)


def logaddexp2(input: Tensor, other: Tensor) -> Tensor:
    a, b = widened(input), widened(other)
    total = a.maximum(b) + (-(a - b).abs()).exp2().log1p() / math.log(2)
    return _narrowed(aten.where(a.isinf() & (a == b), a, total), input, other)


def float_power(input: Any, exponent: Any) -> Tensor:
    return aten.pow(*(x.to(dtypes.float64) if isinstance(x, Tensor) else x for x in (input, exponent)))


def heaviside(input: Tensor, values: Tensor) -> Tensor:
    return aten.where(input == 0, values, (input > 0).to(input.dtype))


def lerp(input: Tensor, end: Tensor, weight: Any) -> Tensor:
    start, gap = widened(input), widened(end) - widened(input)
    share = widened(weight) if isinstance(weight, Tensor) else aten.full([], weight, dtype=start.dtype)
    # Working from the nearer end makes both ends exact.
    return _narrowed(aten.where(share.abs() < 0.5, start + share * gap, widened(end) - gap * (1 - share)), input, end)


def _added(x: Tensor, term: Tensor, value: Any, dtype: dtypes.DType) -> Tensor:
    return (x.to(dtype.wide) + (term if unwrap(value) == 1 else term * value)).to(dtype)


def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Any = 1) -> Tensor:
    dtype = promoted(input, tensor1, tensor2)
    return _added(input, tensor1.to(dtype.wide) * tensor2.to(dtype.wide), value, dtype)


def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Any = 1) -> Tensor:
    require(promoted(tensor1, tensor2).is_float, "addcdiv: expected floating-point tensors to divide")
    dtype = promoted(input, tensor1, tensor2)
    return _added(input, tensor1.to(dtype.wide) / tensor2.to(dtype.wide), value, dtype)


def isfinite(input: Tensor) -> Tensor:
    return ~(input.isinf() | input.isnan())


def isposinf(input: Tensor) -> Tensor:
    return input == math.inf


def isneginf(input: Tensor) -> Tensor:
    return input == -math.inf


def nan_to_num(input: Tensor, nan: float | None = 0.0, posinf: Any = None, neginf: Any = None) -> Tensor:
    if not require_tensor(input).dtype.is_float:
        return input.clone()
    largest = finfo(input.dtype).max
    x = input.masked_fill(isposinf(input), largest if posinf is None else posinf)
    return x.masked_fill(isneginf(input), -largest if neginf is None else neginf).masked_fill(input.isnan(), nan or 0)


def isclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    require(input.dtype is other.dtype, f"isclose: expected one dtype, got {input.dtype} and {other.dtype}")
    a, b = (x.to(promoted(x, 1.0)) for x in (input, other))
    gap = (a - b).abs()
    close = (input == other) | (isfinite(gap) & (gap <= atol + (rtol * b).abs()))
    return close | (input.isnan() & other.isnan()) if equal_nan else close


def allclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Any:
    return isclose(input, other, rtol, atol, equal_nan).all().item()


def equal(input: Tensor, other: Tensor) -> Any:
    return input.shape == other.shape and (input == other).all().item()
