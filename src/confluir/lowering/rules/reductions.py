"""Statistics and searches, from sums and extremes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from confluir import dtypes
from confluir.formula import Size, product
from confluir.ir import ops, shapes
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
    variance = (centred * centred).sum(dims, keepdim) / freedom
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


def _extreme_with_index(name: str, x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    """The first position that holds the extreme, which is NaN if there is one."""
    if x.rank == 0:
        return [x, ops.full((), 0, dtypes.int64)]
    best = emit(name, x, [dim], True)
    index = ops.where((x == best) | ops.isnan(x), ops.positions(x, dim), x.shape[dim]).amin(dim, keepdim)
    return [best.reshape(index.shape), index]


def _index_of_extreme(name: str, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    if dim is None:
        return _extreme_with_index(name, x.reshape([x.numel]), 0, False)[1].reshape([1] * x.rank * keepdim)
    return _extreme_with_index(name, x, dim, keepdim)[1]


for _name in ("max", "min"):
    rule(f"aten.{_name}.dim")(partial(_extreme_with_index, f"a{_name}"))
    rule(f"aten.arg{_name}")(partial(_index_of_extreme, f"a{_name}"))


@rule("aten.sort.stable")
def stable_sort(x: Tensor, _: bool | None, dim: int, descending: bool) -> Any:
    return emit("sort", x, dim, descending)


@rule("aten.topk")
def topk(x: Tensor, count: Size, dim: int, largest: bool, _: bool) -> list[Tensor]:
    if x.rank:
        shapes.require(x.shape[dim] - count, f"{x.shape[dim]} >= {count}, for topk")
    return [part.narrow(dim, 0, count) if x.rank else part for part in emit("sort", x, dim, largest)]


@rule("aten.linalg_vector_norm")
def vector_norm(x: Tensor, order: float, dims: Dims, keepdim: bool, dtype: int | None) -> Tensor:
    result = x.dtype if dtype is None else dtypes.lookup(dtype)
    magnitude = abs(x.to(result.wide))
    if abs(order) == float("inf"):
        return (magnitude.amax(dims, keepdim) if order > 0 else magnitude.amin(dims, keepdim)).to(result)
    if order == 0:
        return (magnitude != 0).sum(dims, keepdim).to(result)
    return ((magnitude**order).sum(dims, keepdim) ** (1 / order)).to(result)
