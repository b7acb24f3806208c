"""Ops that order elements, look for them or count them."""

import math
from functools import partial
from typing import Any

from confluir import dtypes
from confluir.dtypes import DType
from confluir.formula import Size, estimate, interval, maximum, minimum, row_major_strides
from confluir.ir import control, ops, shapes
from confluir.ir.builder import active_builder
from confluir.ir.tensor import Operand, Tensor, as_tensor, emit, result_type
from confluir.lowering.linalg.sorting import sort_keys
from confluir.lowering.registry import rule

_LONGEST_LINEAR_SEARCH = 64
_LONGEST_SORTED_FOR_ONE = 48  # a longer row is searched for one rank, and not sorted
_LEAST_SHARED_TALLY, _MOST_TALLIES, _PLACES_PER_COUNTER = 1 << 16, 16, 16
_SHORTEST_TALLY = 256  # counters, so that two threads seldom write to one cache line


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
    if x.rank == 0:
        return emit("sort", x, dim, False)
    rank = rank.expand(shapes.reduced(x.shape, [x.axis(dim)], True))
    if active_builder.get().builtin and estimate(x.shape[dim]) > _LONGEST_SORTED_FOR_ONE:
        place = _place_of_rank(sort_keys(x), rank, dim)
    else:
        place = emit("gather", emit("sort", x, dim, False)[1], dim, rank)
    shape = shapes.reduced(x.shape, [x.axis(dim)], keepdim)
    return [emit("gather", x, dim, place).reshape(shape), place.reshape(shape)]


def counter_up_to(most: Size) -> DType:
    """The narrower type has twice the lanes."""
    return dtypes.int32 if interval(most)[1] <= dtypes.int32.highest else dtypes.int64


def _place_of_rank(keys: Tensor, rank: Tensor, dim: int) -> Tensor:
    """Builds the key from its highest bit down, each time counting the keys below. No element moves."""
    counter = counter_up_to(keys.shape[dim])

    def count_below(bound: Tensor) -> Tensor:
        return emit("sum.dim_IntList", keys < bound, [dim], True, counter)

    def next_bit(step: Size, carried: list[Tensor]) -> list[Tensor]:
        higher = carried[0] + (as_tensor(1, keys.dtype) << as_tensor(keys.dtype.bits - 1 - step, keys.dtype))
        return [higher.where(count_below(higher) <= rank, carried[0])]

    (key,) = control.repeat(keys.dtype.bits, next_bit, [ops.full(rank.shape, keys.dtype.lowest, keys.dtype)])
    equals_so_far = emit("cumsum", keys == key, dim, counter)
    return (equals_so_far <= (rank - count_below(key)).to(counter)).sum(dim, keepdim=True)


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

    def halved(found: Tensor, step: Operand) -> Tensor:
        return (found + step).where(comes_before(emit("gather", edges, -1, found + step - 1), rows), found)

    # The answer lies between `found` and `found + left`, and each step halves what is left.
    found = ops.full(rows.shape, 0, dtypes.int64)
    if isinstance(length, int) and length > _LONGEST_LINEAR_SEARCH:
        for bit in range(length.bit_length()):
            found = halved(found, ((length >> bit) + 1) // 2)
    elif _is_long_in_native_code(length):
        found, _ = control.while_loop(
            lambda _, left: left > 0,
            lambda found, left: [halved(found, (left + 1) // 2), left // 2],
            [found, as_tensor(length, dtypes.int64)],
        )
    else:
        found = comes_before(edges.unsqueeze(-2), rows.unsqueeze(-1)).sum(-1)
    return found.reshape(wanted.shape).to(dtypes.int32 if as_int32 else dtypes.int64)


def _is_long_in_native_code(length: Size) -> bool:
    """Other compilers are better off comparing all pairs than with our loops, sorts and scatters."""
    return active_builder.get().builtin and interval(length)[1] > _LONGEST_LINEAR_SEARCH


def starts_up_to(starts: Tensor, length: Size) -> Tensor:
    """For each position below `length`, how many of a row's rising `starts` lie at it or before it."""
    shape = [*starts.shape[:-1], length]
    if not _is_long_in_native_code(starts.shape[-1]):
        return searchsorted(starts, ops.arange(length).expand(shape), right=True)
    places, blank = ops.clamp(starts.to(dtypes.int64), 0, length), ops.full([*shape[:-1], length + 1], 0, dtypes.int64)
    return emit("cumsum", counted(blank, places).narrow(-1, 0, length), -1)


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
    members = members.reshape([count := members.numel])
    if _is_long_in_native_code(count):
        ordered = emit("sort", members, 0, False)[0]
        places = searchsorted(ordered, elements)
        is_member = (emit("take", ops.pad(ordered, [0], [1]), places) == elements) & (places < count)
    else:
        is_member = (elements.unsqueeze(-1) == members).sum(-1) != 0
    return ~is_member if invert else is_member


@rule("aten.repeat_interleave.Tensor")
def repeat_interleave(counts: Tensor, total: Size | None) -> Tensor:
    ops.require_all(counts >= 0, "repeats must not be negative")
    if total is not None:
        ops.require_all(counts.sum() == total, "output_size must be the sum of the repeats")
    total = control.measure(counts.sum(), 0) if total is None else total
    return starts_up_to(emit("cumsum", counts, 0), total).to(counts.dtype)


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
    return tally(chosen, bins + 1).narrow(0, 0, bins).to(x.dtype)


def counted(counts: Tensor, places: Tensor) -> Tensor:
    """`counts` with one more for each of the places, along the last dimension."""
    return emit("scatter_add", counts, -1, places, ops.full(places.shape, 1, dtypes.int64))


def tally(places: Tensor, count: Size) -> Tensor:
    """How often a row holds each number below `count`. Pieces of a long one get counters, and threads, of their own."""
    length = places.numel
    if not active_builder.get().builtin or interval(length)[1] < _LEAST_SHARED_TALLY:
        return counted(ops.full([count], 0, dtypes.int64), places)
    further = length // (_PLACES_PER_COUNTER * count + _LEAST_SHARED_TALLY // 2)
    pieces = minimum(minimum(further + 1, _MOST_TALLIES), 2 * further)  # none rather than one, which would be copied
    each = length // maximum(pieces, 1)
    rows = places.narrow(0, 0, pieces * each).reshape([pieces, each])
    blank = ops.full([pieces, maximum(count, _SHORTEST_TALLY)], 0, dtypes.int64)
    counts = counted(blank, rows).narrow(1, 0, count).sum(0)
    return counted(counts, places.narrow(0, pieces * each, length - pieces * each))
