"""Ops whose results have a size that depends on data."""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any

from confluir import dtypes
from confluir.errors import UnsupportedError
from confluir.formula import Size, interval, maximum, minimum, product
from confluir.ir import control, ops, shapes
from confluir.ir.builder import active_builder
from confluir.ir.tensor import Tensor, emit
from confluir.lowering.registry import rule
from confluir.lowering.rules.searching import counted, counter_up_to, tally

_WIDEST_SORTED_ROW = 64
_LEAST_COUNTED = 4096  # fewer integers are not worth compiling a second way to their distinct values


def selected(mask: Tensor) -> Tensor:
    """The flat positions at which `mask` is set."""
    flat = mask.reshape([mask.numel]).to(dtypes.bool_)
    if flat.numel == 0:
        return ops.arange(0)
    counter = counter_up_to(flat.numel)
    count = control.measure(emit("sum.dim_IntList", flat, [0], False, counter), 0, flat.numel)
    slots = (emit("cumsum", flat, 0, counter).to(dtypes.int64) - 1).where(flat, count)  # a spare slot takes the rest
    return emit("scatter.src", ops.full([count + 1], 0, dtypes.int64), 0, slots, ops.arange(flat.numel)).narrow(
        0, 0, count
    )


def coordinates(mask: Tensor) -> list[Tensor]:
    rest, found = selected(mask), list[Tensor]()
    for size in reversed(mask.shape[1:]):
        outer = emit("div.Scalar_mode", rest, maximum(size, 1), "trunc")
        rest, found = outer, [rest - outer * size, *found]
    return [rest, *found][: mask.rank]


@rule("aten.nonzero")
def nonzero(x: Tensor) -> Tensor:
    if x.rank == 0:
        return ops.full([selected(x).numel, 0], 0, dtypes.int64)
    return ops.cat([column.unsqueeze(1) for column in coordinates(x)], 1)


@rule("aten.masked_select")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    shape = shapes.broadcast(x.shape, mask.shape)
    return emit("index_select", x.expand(shape).reshape([product(shape)]), 0, selected(mask.expand(shape)))


@rule("aten.bincount")
def bincount(x: Tensor, weights: Tensor | None, least: Size) -> Tensor:
    values = x.to(dtypes.int64)
    count = maximum(control.measure(ops.maximum(ops.peak(values), -1) + 1, 0), least)
    if weights is None:
        return tally(values, count)
    wide = dtypes.float32 if weights.dtype is dtypes.float32 else dtypes.float64
    return emit("scatter_add", ops.full([count], 0, wide), 0, values, weights.to(wide))


def distinct_rows(rows: Tensor, *, consecutive: bool = False) -> list[Tensor]:
    """Where each distinct row first occurs, in ascending order; each row's number among those; and their counts."""
    length, width = rows.shape
    if not consecutive and (not isinstance(width, int) or width > _WIDEST_SORTED_ROW):
        raise UnsupportedError(f"slices are only sorted if they have a fixed size of at most {_WIDEST_SORTED_ROW}")
    order = ops.arange(length)
    if length == 0:
        return [order] * 3
    for column in () if consecutive else reversed(range(int(width))):
        keys = rows.narrow(1, column, 1).reshape([length])
        if column == width - 1:
            order = emit("sort", keys, 0, False)[1]
        else:
            order = emit("index_select", order, 0, emit("sort", emit("index_select", keys, 0, order), 0, False)[1])
    ranks, ordered = ops.arange(length), emit("index_select", rows, 0, order)
    previous = ops.pad(ordered, [1, 0], [0, 0]).narrow(0, 0, length)
    is_first = ((ordered != previous).sum(1) > 0) | (ranks == 0)
    starts = selected(is_first)
    ends = ops.pad(starts, [0], [1]).narrow(0, minimum(starts.numel, 1), starts.numel)
    counts = ends.where(ops.arange(starts.numel) < starts.numel - 1, length) - starts
    numbers = emit("scatter.src", ranks, 0, order, emit("cumsum", is_first, 0) - 1)
    return [emit("index_select", order, 0, starts), numbers, counts]


def _unique_slices(x: Tensor, axis: int, consecutive: bool) -> list[Tensor]:
    others = [other for other in range(x.rank) if other != axis]
    rows = x.permute([axis, *others]).reshape([x.shape[axis], product(x.shape[n] for n in others)])
    firsts, numbers, counts = distinct_rows(rows, consecutive=consecutive)
    return [emit("index_select", x, axis, firsts), numbers, counts]


def _unique_integers(x: Tensor, wanted: Sequence[bool]) -> list[Tensor]:
    """Those of the three results that are wanted. If the values span less than their number, nothing is sorted."""
    values = x.to(dtypes.int64)
    least = ~ops.peak(~values)
    span = ops.peak(values) - least  # negative if it overflows

    def by_counting() -> list[Tensor]:
        # Not `tally`: a branch reserves memory for its worst case, here a full set of counters for each piece.
        counts = counted(ops.full([control.measure(span + 1, 0, x.numel)], 0, dtypes.int64), values - least)
        present, numbers = selected(counts), emit("index_select", emit("cumsum", counts != 0, 0) - 1, 0, values - least)
        return [*compress([(present + least).to(x.dtype), numbers, emit("index_select", counts, 0, present)], wanted)]

    is_dense = (span >= 0) & (span < x.numel)
    return control.cond(is_dense, by_counting, lambda: [*compress(_unique_slices(x, 0, False), wanted)])


def _unique(x: Tensor, dim: int | None, inverse: bool, counts: bool, consecutive: bool) -> list[Tensor]:
    if dim is not None:
        return _unique_slices(x, x.axis(dim), consecutive)
    flat, wanted = x.reshape([x.numel]), (True, inverse, counts)
    is_countable = x.dtype.is_integer and x.dtype is not dtypes.uint64 and interval(x.numel)[1] >= _LEAST_COUNTED
    if is_countable and not consecutive and active_builder.get().builtin:
        values, *others = _unique_integers(flat, wanted)
    else:
        values, *others = compress(_unique_slices(flat, 0, consecutive), wanted)
    # PyTorch returns what was not asked for as an empty tensor.
    return [
        values,
        others[0].reshape(x.shape) if inverse else ops.arange(0),
        others[-1].narrow(0, 0, values.numel) if counts else ops.arange(0),
    ]


def _sorted_unique(dim: int | None, x: Tensor, _: Any, inverse: bool, counts: bool = False) -> list[Tensor]:
    return _unique(x, dim, inverse, counts, consecutive=False)


rule("aten._unique2")(partial(_sorted_unique, None))
rule("aten._unique")(lambda *operands: _sorted_unique(None, *operands)[:2])
rule("aten.unique_dim")(lambda x, dim, *options: _sorted_unique(dim, x, *options))
rule("aten.unique_consecutive")(lambda x, inverse, counts, dim: _unique(x, dim, inverse, counts, consecutive=True))
