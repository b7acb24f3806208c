"""Statistics, norms and distances, from sums and extremes."""

import math
from collections.abc import Sequence
from typing import Any

from confluir import dtypes
from confluir.formula import Size, minimum, product
from confluir.ir import ops
from confluir.ir.tensor import Tensor, emit
from confluir.lowering.complex.value import real
from confluir.lowering.registry import complex_rule, rule

Dims = int | Sequence[int] | None


def _count(x: Tensor, dims: Dims) -> Size:
    return product(x.shape[axis] for axis in x.axes(dims))


@rule("aten.sum")
def sum_all(x: Tensor, dtype: int | None) -> Tensor:
    return emit("sum.dim_IntList", x, x.axes(None), False, dtype)


@rule("aten.prod")
def prod_all(x: Tensor, dtype: int | None) -> Tensor:
    return emit("prod.dim_int", x.reshape([x.numel]), 0, False, dtype)


@rule("aten.mean.dim")
def mean(x: Tensor, dims: Dims, keepdim: bool, dtype: int | None = None) -> Tensor:
    result = x.dtype if dtype is None else dtypes.lookup(dtype)
    return (x.to(result.wide).sum(dims, keepdim) / _count(x, dims)).to(result)


rule("aten.mean")(lambda x, dtype: mean(x, None, False, dtype))
rule("aten.max")(lambda x: x.amax())
rule("aten.min")(lambda x: x.amin())


def _moments(x: Tensor, dims: Dims, correction: float | None, keepdim: bool) -> list[Tensor]:
    """The variance and the mean, in a type that holds the square of any element."""
    wide = x.to(dtypes.float32 if x.dtype is dtypes.float16 else dtypes.float64)
    centre = mean(wide, dims, True)
    centred = wide - centre
    # With no degree of freedom left this divides by zero and gives NaN; upstream gives -0.0.
    freedom = ops.maximum(ops.full((), _count(x, dims), wide.dtype) - (1 if correction is None else correction), 0)
    squares = (centred * centred).sum(dims, keepdim)
    variance = ops.full(squares.shape, math.nan, wide.dtype) if x.numel == 0 else squares / freedom  # TOSA folds 0 / 0
    return [variance, centre.reshape(variance.shape)]


def _as_running_mean(centre: Tensor, x: Tensor, dims: Dims) -> Tensor:
    """PyTorch updates this mean element by element, which turns an infinity into NaN unless it comes last."""
    last = x
    for axis in x.axes(dims):
        last = last.narrow(axis, x.shape[axis] - minimum(x.shape[axis], 1), minimum(x.shape[axis], 1))
    infinite, infinite_last = (ops.isinf(part).sum(dims).reshape(centre.shape) for part in (x, last))
    return centre.where(infinite == infinite_last, math.nan)


@rule("aten.var_mean.correction")
def var_mean(x: Tensor, dims: Dims, *options: Any) -> list[Tensor]:
    variance, centre = _moments(x, dims, *options)
    return [variance.to(x.dtype), _as_running_mean(centre, x, dims).to(x.dtype)]


@rule("aten.std_mean.correction")
def std_mean(x: Tensor, dims: Dims, *options: Any) -> list[Tensor]:
    variance, centre = _moments(x, dims, *options)
    return [variance.sqrt().to(x.dtype), _as_running_mean(centre, x, dims).to(x.dtype)]


rule("aten.var.correction")(lambda x, *options: _moments(x, *options)[0].to(x.dtype))
rule("aten.std.correction")(lambda x, *options: _moments(x, *options)[0].sqrt().to(x.dtype))


@complex_rule("aten.logsumexp")
def logsumexp(x: Tensor, dims: Dims, keepdim: bool) -> Tensor:
    x = x if x.dtype.is_complex else ops.to_float(x)
    wide = ops.widen(x)
    peak = ops.peak(real(wide), dims, keepdim=True)
    shift = peak.where(~ops.isinf(peak), 0)
    total = (wide - shift).exp().sum(dims, keepdim).log()
    return (total + shift.reshape(total.shape)).to(x.dtype)


@rule("aten.any", "aten.any.dim", "aten.any.dims")
def any_(x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    truth = x.to(dtypes.bool_)
    found = truth if dims == [] else emit("sum.dim_IntList", truth, x.axes(dims), keepdim, dtypes.int64) > 0
    return found.to(dtypes.uint8) if x.dtype is dtypes.uint8 else found


@rule("aten.all", "aten.all.dim", "aten.all.dims")
def all_(x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    holds = ~any_(~x.to(dtypes.bool_), dims, keepdim)
    return holds.to(dtypes.uint8) if x.dtype is dtypes.uint8 else holds


@rule("aten.linalg_vector_norm")
def vector_norm(x: Tensor, order: float, dims: Dims, keepdim: bool, dtype: int | None) -> Tensor:
    result = x.dtype if dtype is None else dtypes.lookup(dtype)
    magnitude = abs(x.to(result.wide))
    if abs(order) == float("inf"):
        return (magnitude.amax(dims, keepdim) if order > 0 else magnitude.amin(dims, keepdim)).to(result)
    if order == 0:
        return (magnitude != 0).sum(dims, keepdim).to(result)
    if _count(x, dims) == 1:  # a power could overflow
        return magnitude.sum(dims, keepdim).to(result)
    # As a number, the exponent -2 would square first, and overflow.
    powers = magnitude ** (order if order > 0 else ops.full((), order, magnitude.dtype))
    return (powers.sum(dims, keepdim) ** (1 / order)).to(result)


@rule("aten.dist")
def distance(a: Tensor, b: Tensor, order: float) -> Tensor:
    return vector_norm(a - b, order, None, False, None)


@rule("aten._cdist_forward")
def all_distances(a: Tensor, b: Tensor, order: float, _: int | None) -> Tensor:
    differences = a.unsqueeze(-2) - b.unsqueeze(-3)
    return differences.sum(-1) if a.shape[-1] == 0 else vector_norm(differences, order, -1, False, None)


@rule("aten._pdist_forward")
def pair_distances(x: Tensor, order: float) -> Tensor:
    """Between rows i < j, in the order of the upper triangle."""
    count, pairs = x.shape[0], ops.arange(x.shape[0] * (x.shape[0] - 1) // 2)
    # Counted from the end, the rows hold 1, 2, 3, ... pairs.
    remaining = pairs.numel - 1 - pairs
    level = (((remaining * 8 + 1).to(dtypes.float64).sqrt() - 1) / 2).to(dtypes.int64)
    level = level + ((level + 1) * (level + 2) <= remaining * 2)  # an export's root may be a little off
    level = ops.where(level * (level + 1) > remaining * 2, level - 1, level)
    first, second = count - 2 - level, count - 1 - (remaining - level * (level + 1) // 2)
    differences = emit("index_select", x, 0, first) - emit("index_select", x, 0, second)
    return differences.sum(-1) if x.shape[1] == 0 else vector_norm(differences, order, -1, False, None)
