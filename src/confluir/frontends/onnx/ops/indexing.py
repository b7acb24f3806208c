"""Gathers, scatters and selections."""

from typing import Any

from confluir import dtypes
from confluir.formula import Size, is_nonnegative, product
from confluir.frontends.onnx import known
from confluir.frontends.onnx.known import IntsOperand
from confluir.frontends.onnx.registry import converts
from confluir.ir import control, ops, shapes
from confluir.ir.tensor import Tensor, emit
from confluir.lowering.rules.selection import coordinates, distinct_rows, selected

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


def _wrapped(indices: Tensor, x: Tensor, axis: int) -> Tensor:
    indices = indices.to(dtypes.int64)
    return indices.where(indices >= 0, indices + x.shape[axis])


def _columns(indices: Tensor) -> list[Tensor]:
    return [indices.narrow(-1, n, 1).reshape(indices.shape[:-1]) for n in range(known.fixed(indices.shape[-1]))]


def _require_within(indices: Tensor, count: Size) -> None:
    if (values := known.peek(indices)) is None:
        ops.require_all((indices >= -count) & (indices < count), "an index is out of range")
    elif values.size:
        for index in (int(values.min()), int(values.max())):
            _checked_position(index, count)


def _checked_position(index: Size, count: Size) -> Size:
    position = shapes.wrapped(index, count)
    for margin in (position, count - 1 - position):
        shapes.require(margin, f"the index {index} to lie within {count}")
    return position


@converts("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    axis = x.axis(axis)
    if indices.numel == 1 and not isinstance(index := known.entries(indices)[0], Tensor):
        position = _checked_position(index, x.shape[axis])
        return x.narrow(axis, position, 1).reshape([*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]])
    indices = indices.to(dtypes.int64)
    if not is_nonnegative(product(shapes.replaced(x.shape, axis, 1)) - 1):  # reading nothing would check nothing
        _require_within(indices, x.shape[axis])
    return emit("index.Tensor", x, [*[None] * axis, indices])


@converts("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return emit("gather", x, axis, _wrapped(indices, x, axis))


@converts("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batches = [
        ops.arange(size).reshape([size] + [1] * (indices.rank - 2 - n)) for n, size in enumerate(x.shape[:batch_dims])
    ]
    chosen = batches + _columns(indices.to(dtypes.int64))
    return emit("index.Tensor", x, chosen) if chosen else x.expand([*indices.shape[:-1], *x.shape])


@converts("ScatterElements", "Scatter")
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str = "none") -> Tensor:
    if reduction == "none":
        return emit("scatter.src", x, axis, _wrapped(indices, x, axis), updates)
    return emit("scatter_reduce.two", x, axis, _wrapped(indices, x, axis), updates, _REDUCTIONS[reduction], True)


@converts("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    columns = _columns(indices.to(dtypes.int64))
    if reduction in ("none", "add") and columns:
        return emit("index_put", x, columns, updates, reduction == "add")
    leading, width = x.shape[: len(columns)], product(x.shape[len(columns) :])
    # Reading a table of flat positions checks each index against its own dimension.
    table = ops.arange(product(leading)).reshape(leading)
    rows = emit("index.Tensor", table, columns) if columns else table.expand(indices.shape[:-1])
    spread = rows.reshape([rows.numel, 1]).expand([rows.numel, width])
    flat = x.reshape([product(leading), width])
    return scatter_elements(flat, spread, updates.reshape(spread.shape), axis=0, reduction=reduction).reshape(x.shape)


@converts("TensorScatter")
def tensor_scatter(cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int, mode: str) -> Tensor:
    places = ops.positions(update, axis)
    if starts is not None:
        starts = starts.reshape([starts.numel] + [1] * (update.rank - 1))
        if mode == "circular":
            ops.require_all(starts >= 0, "a write index is negative")
            starts = starts % cache.shape[axis]
        places = places + starts
    places = places % cache.shape[axis] if mode == "circular" else places
    return emit("scatter.src", cache, axis, places.expand(update.shape), update)


@converts("OneHot")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int) -> Tensor:
    count = control.measure(known.entries(depth.to(dtypes.int64))[0], 1)
    wanted = indices.to(dtypes.int64).unsqueeze(axis)
    classes = ops.arange(count).reshape([count] + [1] * (wanted.rank - 1 - wanted.axis(axis)))
    off, on = (values.narrow(0, n, 1).reshape([]) for n in (0, 1))
    return ops.where((classes == wanted) | (classes == wanted + count), on, off)


@converts("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int) -> Tensor:
    steps, ends = ops.positions(x, time_axis), lengths.reshape([lengths.numel] + [1] * (x.rank - 1 - batch_axis))
    ops.require_all(ends >= 0, "a sequence's length is negative")
    return emit("gather", x, time_axis, ops.where(steps < ends, ends - 1 - steps, steps).expand(x.shape))


@converts("TopK")
def top_k(x: Tensor, k: IntsOperand, *, axis: int, largest: int = 1, sorted: int = 1) -> Any:
    count = control.measure(known.entries(k)[0], 0, x.shape[axis])
    return tuple(emit("topk", x, count, axis, bool(largest), True))


@converts("NonZero")
def nonzero(x: Tensor) -> Tensor:
    return (
        ops.cat([row.unsqueeze(0) for row in coordinates(x)], 0)
        if x.rank
        else ops.full([0, selected(x).numel], 0, dtypes.int64)
    )


@converts("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    x, axis = (x.reshape([x.numel]), 0) if axis is None else (x, x.axis(axis))
    flags = emit("slice.Tensor", condition, 0, 0, x.shape[axis], 1)  # ONNX Runtime ignores those past the end
    return emit("index_select", x, axis, selected(flags))


@converts("Unique")
def unique(x: Tensor, *, sorted: int, axis: int | None = None) -> Any:
    x, axis = (x.reshape([x.numel]), 0) if axis is None else (x, x.axis(axis))
    others = [dim for dim in range(x.rank) if dim != axis]
    rows = x.permute([axis, *others]).reshape([x.shape[axis], product(x.shape[dim] for dim in others)])
    firsts, numbers, counts = distinct_rows(rows)
    if not sorted:
        firsts, order = emit("sort", firsts, 0, False)
        counts = emit("index_select", counts, 0, order)
        numbers = emit("index_select", emit("scatter.src", order, 0, order, ops.arange(order.numel)), 0, numbers)
    return emit("index_select", x, axis, firsts), firsts, numbers, counts
