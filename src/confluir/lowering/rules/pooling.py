"""Adaptive and fractional pools. Those with a fixed window are primitives."""

from collections.abc import Sequence

from confluir import dtypes
from confluir.formula import Size, product
from confluir.ir import ops, shapes
from confluir.ir.tensor import Tensor, as_tensor, emit
from confluir.lowering.registry import rule


@rule("aten._adaptive_avg_pool2d", "aten._adaptive_avg_pool3d")
def adaptive_average_pool(x: Tensor, sizes: Sequence[Size]) -> Tensor:
    return emit(f"adaptive_avg_pool{len(sizes)}d", x, sizes)


def _window_positions(length: Size, count: Size) -> Tensor:
    """A row for each window; a short one repeats its last position."""
    windows = ops.arange(count).unsqueeze(1)
    last = ((windows + 1) * length - 1) // count
    return ops.minimum(windows * length // count + ops.arange(shapes.widest_window(length, count)), last)


@rule("aten.adaptive_max_pool2d", "aten.adaptive_max_pool3d")
def adaptive_max_pool(x: Tensor, counts: Sequence[Size]) -> list[Tensor]:
    leading, lengths = x.shape[: -len(counts)], x.shape[-len(counts) :]
    flat = as_tensor(0, dtypes.int64)
    for length, count in zip(lengths, counts, strict=True):
        flat = flat.reshape([*flat.shape, 1, 1]) * length + _window_positions(length, count)
    plane = x.reshape([*leading, product(lengths)])
    windows = emit("index.Tensor", plane, [None] * len(leading) + [flat])
    return _largest_of(windows, flat, len(counts), product(lengths))


def _largest_of(windows: Tensor, flat: Tensor, rank: int, area: Size) -> list[Tensor]:
    """The index is that of the first maximum in the window, or of the last NaN."""
    taps = range(windows.rank - 2 * rank + 1, windows.rank, 2)
    best = windows.amax(taps, keepdim=True)
    last_nan = flat.where(ops.isnan(windows), -1).amax(taps)
    first_best = flat.where(windows == best, area).amin(taps)
    return [best.reshape(last_nan.shape), ops.where(last_nan >= 0, last_nan, first_best)]


@rule("aten.fractional_max_pool2d", "aten.fractional_max_pool3d")
def fractional_max_pool(x: Tensor, sizes: Sequence[Size], counts: Sequence[Size], samples: Tensor) -> list[Tensor]:
    """`samples` says how far the windows of each plane are shifted; in two dimensions, the last one comes first."""
    rank = len(counts)
    leading, lengths = x.shape[:-rank], x.shape[-rank:]
    samples = samples.narrow(0, 0, product(leading[:-1])).reshape([*leading, rank])
    flat = ops.full(leading, 0, dtypes.int64)
    for axis, (length, size, count) in enumerate(zip(lengths, sizes, counts, strict=True)):
        shift, steps = samples.narrow(-1, 1 - axis if rank == 2 else axis, 1), ops.arange(count)
        stride = as_tensor(length - size, x.dtype) / ops.maximum(as_tensor(count - 1, x.dtype), 1)
        starts = ((shift + steps) * stride).to(dtypes.int64) - (shift * stride).to(dtypes.int64)
        starts = starts.where(steps < count - 1, length - size).reshape([*leading, *[1] * (2 * axis), count, 1])
        flat = flat.reshape([*flat.shape, 1, 1]) * length + starts + ops.arange(size)
    chosen = flat.reshape([*leading, product(flat.shape[len(leading) :])])
    windows = emit("gather", x.reshape([*leading, product(lengths)]), -1, chosen).reshape(flat.shape)
    return _largest_of(windows, flat, rank, product(lengths))
