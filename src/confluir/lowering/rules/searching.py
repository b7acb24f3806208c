"""Ops that order elements, look for them or count them."""

import math
from functools import partial
from typing import Any

from confluir import dtypes
from confluir.formula import Size, maximum, row_major_strides
from confluir.ir import control, ops, shapes
from confluir.ir.tensor import Operand, Tensor, as_tensor, emit, result_type
from confluir.lowering.registry import rule

_LONGEST_LINEAR_SEARCH = 64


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


def _ranked(x: Tensor, rank: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    """The element that sorting would put at `rank`, and where it is now."""
    parts = emit("sort", x, dim, False)
    if x.rank == 0:
        return parts
    rank = rank.expand(shapes.reduced(x.shape, [x.axis(dim)], True))
    return [emit("gather", part, dim, rank).reshape(shapes.reduced(x.shape, [x.axis(dim)], keepdim)) for part in parts]


@rule("aten.kthvalue")
def kth_value(x: Tensor, k: Size, dim: int, keepdim: bool) -> list[Tensor]:
    return _ranked(x, as_tensor(k - 1, dtypes.int64), dim, keepdim)


@rule("aten.nanmedian.dim")
def nanmedian(x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    count = (x == x).sum(dim, keepdim=True)
    return _ranked(x, ops.maximum(count - 1, 0) // 2, dim, keepdim)


@rule("aten.median.dim")
def median(x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    # NaN sorts last, so the first one follows the numbers.
    count, length = (x == x).sum(dim, keepdim=True), x.shape[dim] if x.rank else 1
    return _ranked(x, count.where(count < length, (length - 1) // 2), dim, keepdim)


def _median_of_all(along: Any, x: Tensor) -> Tensor:
    of_nothing = math.nan if x.dtype.is_float else x.dtype.lowest if x.dtype.bits >= 32 else 0  # NaN, as C converts it
    return along(ops.pad(x.reshape([x.numel]), [0], [maximum(1 - x.numel, 0)], of_nothing), 0, False)[0]


rule("aten.median")(lambda x: _median_of_all(median, x))
rule("aten.nanmedian")(lambda x: _median_of_all(nanmedian, x))


@rule("aten.searchsorted.Tensor", "aten.searchsorted.Scalar")
def searchsorted(
    edges: Tensor,
    values: Operand,
    as_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    dtype, length = result_type(edges, values), edges.shape[-1]
    edges = (edges if sorter is None else emit("gather", edges, -1, sorter)).to(dtype)
    wanted = as_tensor(values, dtype)
    rows = wanted.reshape([wanted.numel]) if edges.rank == 1 else wanted

    def comes_before(edge: Tensor, value: Tensor) -> Tensor:
        return (edge <= value if right or side == "right" else edge < value) | ops.isnan(value)  # NaN comes last

    if isinstance(length, int) and length > _LONGEST_LINEAR_SEARCH:
        found = ops.full(rows.shape, 0, dtypes.int64)
        for bit in reversed(range(length.bit_length())):
            further = ops.minimum(found + (1 << bit), length)
            found = further.where(comes_before(emit("gather", edges, -1, further - 1), rows), found)
    else:
        found = comes_before(edges.unsqueeze(-2), rows.unsqueeze(-1)).sum(-1)
    return found.reshape(wanted.shape).to(dtypes.int32 if as_int32 else dtypes.int64)


def require_rising(offsets: Tensor, length: Size) -> None:
    """The starts of segments among `length` elements, along the last dimension."""
    previous = ops.pad(offsets, [1], [0]).narrow(-1, 0, offsets.shape[-1])
    holds = (previous <= offsets) & (offsets <= length)
    ops.require_all(holds, "offsets must not be negative, decrease, or lie beyond the end of the data")


@rule("aten.bucketize.Tensor", "aten.bucketize.Scalar")
def bucketize(values: Operand, edges: Tensor, as_int32: bool, right: bool) -> Tensor:
    return searchsorted(edges, values, as_int32, right)


@rule("aten.isin.Tensor_Tensor", "aten.isin.Tensor_Scalar", "aten.isin.Scalar_Tensor")
def isin(elements: Operand, members: Operand, _: bool, invert: bool) -> Tensor:
    # torch's decomposition searches a sorted copy, in which NaN hides other members.
    elements, members = (as_tensor(x, result_type(elements, members)) for x in (elements, members))
    matches = (elements.unsqueeze(-1) == members.reshape([members.numel])).sum(-1)
    return matches == 0 if invert else matches != 0


@rule("aten.repeat_interleave.Tensor")
def repeat_interleave(counts: Tensor, total: Size | None) -> Tensor:
    ops.require_all(counts >= 0, "repeats must not be negative")
    if total is not None:
        ops.require_all(counts.sum() == total, "output_size must be the sum of the repeats")
    total = control.measure(counts.sum(), 0) if total is None else total
    return searchsorted(emit("cumsum", counts, 0), ops.arange(total), right=True).to(counts.dtype)


@rule("aten.nonzero_static")
def nonzero_static(x: Tensor, count: Size, fill: Size) -> Tensor:
    seen = emit("cumsum", (x != 0).reshape([x.numel]), 0)
    flat = searchsorted(seen, ops.arange(count), right=True).unsqueeze(1)
    strides = row_major_strides(x.shape)
    columns = [flat // maximum(stride, 1) % maximum(size, 1) for size, stride in zip(x.shape, strides, strict=True)]
    return ops.cat(columns, 1).where(flat < x.numel, fill) if columns else flat.narrow(1, 0, 0)


@rule("aten.histc")
def histogram(x: Tensor, bins: int, low: float, high: float) -> Tensor:
    values = ops.widen(x).reshape([x.numel])
    first, last = as_tensor(low, values.dtype), as_tensor(high, values.dtype)
    if low == high:
        first, last = -ops.peak(-values), ops.peak(values)
    first, last = first.where(first != last, first - 1), last.where(first != last, last + 1)
    chosen = ops.minimum(((values - first) * bins / (last - first)).to(dtypes.int64), bins - 1)
    chosen = chosen.where((values >= first) & (values <= last), bins)  # a spare bin for the rest
    counts = emit("scatter_add", ops.full([bins + 1], 0, dtypes.int64), 0, chosen, ops.full([x.numel], 1, dtypes.int64))
    return counts.narrow(0, 0, bins).to(x.dtype)
