"""Statistics, norms and distances, from sums and extremes."""

import math
from collections.abc import Sequence

from confluir import dtypes
from confluir.formula import Size, product
from confluir.ir import ops
from confluir.ir.tensor import Tensor, emit
from confluir.lowering.registry import rule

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


@rule("aten.var_mean.correction")
def var_mean(x: Tensor, dims: Dims, correction: float | None, keepdim: bool) -> list[Tensor]:
    wide = ops.widen(x)
    centre = mean(wide, dims, True)
    centred = wide - centre
    # With no degree of freedom left this divides by zero and gives NaN; upstream gives -0.0.
    freedom = ops.maximum(ops.full((), _count(x, dims), wide.dtype) - (1 if correction is None else correction), 0)
    squares = (centred * centred).sum(dims, keepdim)
    variance = ops.full(squares.shape, math.nan, wide.dtype) if x.numel == 0 else squares / freedom  # TOSA folds 0 / 0
    return [variance.to(x.dtype), centre.reshape(variance.shape).to(x.dtype)]


rule("aten.var.correction")(lambda *arguments: var_mean(*arguments)[0])
rule("aten.std.correction")(lambda x, *options: var_mean(ops.widen(x), *options)[0].sqrt().to(x.dtype))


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
    return ((magnitude**order).sum(dims, keepdim) ** (1 / order)).to(result)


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
