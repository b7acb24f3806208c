"""Adaptive pools. Those with a fixed window are primitives."""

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
    """The index is that of the first maximum in the window, or of the last NaN."""
    leading, lengths = x.shape[: -len(counts)], x.shape[-len(counts) :]
    flat = as_tensor(0, dtypes.int64)
    for length, count in zip(lengths, counts, strict=True):
        flat = flat.reshape([*flat.shape, 1, 1]) * length + _window_positions(length, count)
    plane = x.reshape([*leading, product(lengths)])
    windows = emit("index.Tensor", plane, [None] * len(leading) + [flat])
    taps = range(len(leading) + 1, windows.rank, 2)
    best = windows.amax(taps, keepdim=True)
    last_nan = flat.where(ops.isnan(windows), -1).amax(taps)
    first_best = flat.where(windows == best, product(lengths)).amin(taps)
    return [best.reshape(last_nan.shape), ops.where(last_nan >= 0, last_nan, first_best)]
