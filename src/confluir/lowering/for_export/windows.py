"""Pools and convolutions that upstream cannot lower, from strided slices."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any

from confluir.formula import product
from confluir.ir import ops, shapes
from confluir.ir.tensor import Tensor, emit
from confluir.lowering.for_export.pooling import overhangs


def _taps(x: Tensor, dim: int, window: shapes.Window) -> Iterator[Tensor]:
    """Each place in the window, for all windows at once. `x` holds its padding."""
    reach = (window._replace(padding=0).positions(x.shape[dim]) - 1) * window.stride + 1
    for start in (tap * window.dilation for tap in range(int(window.size))):
        yield emit("slice.Tensor", x, dim, start, start + reach, window.stride)


def _padded(x: Tensor, windows: Sequence[shapes.Window], ceil_mode: bool, value: float) -> Tensor:
    return ops.pad(x, [window.padding for window in windows], overhangs(x, windows, ceil_mode), value)


def pooled(
    combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, windows: Sequence[shapes.Window], fill: float
) -> Tensor:
    x = _padded(x, windows, False, fill)
    for dim, window in enumerate(windows, -len(windows)):
        x = reduce(combine, _taps(x, dim, window))
    return x


def convolved(x: Tensor, weight: Tensor, windows: Sequence[shapes.Window], groups: int) -> Tensor:
    """A convolution as one matrix product for each group, over all the places in a window at once."""
    views = [_padded(x, windows, False, 0)]
    for dim, window in enumerate(windows, -len(windows)):
        views = [tap for view in views for tap in _taps(view, dim, window)]
    (batch, _, *lengths), outputs, depth = views[0].shape, weight.shape[0], product(weight.shape[1:])
    columns = ops.cat([view.unsqueeze(2) for view in views], 2).reshape([batch, groups, depth, product(lengths)])
    return (weight.reshape([groups, outputs // groups, depth]) @ columns).reshape([batch, outputs, *lengths])


def _max_pool_with_indices(rank: int, x: Tensor, *settings: Any) -> list[Tensor]:
    """The index is that of the first maximum in the window, or of the last NaN. That of the padding is -1."""

    def better(best: Sequence[Tensor], other: Sequence[Tensor]) -> list[Tensor]:
        wins = (other[0] > best[0]) | ops.isnan(other[0]) | (best[1] < 0)
        return [new.where(wins, old) for new, old in zip(other, best, strict=True)]

    windows, lengths = shapes.windows(rank, *settings[:4]), x.shape[-rank:]
    flat = ops.arange(product(lengths)).reshape(lengths)
    pair = [_padded(x, windows, settings[4], x.dtype.lowest), _padded(flat, windows, settings[4], -1)]
    for dim, window in reversed(list(enumerate(windows, -rank))):
        taps = zip(_taps(pair[0], dim, window), _taps(pair[1], dim, window), strict=True)
        pair = reduce(better, [list(tap) for tap in taps])
    return [pair[0], pair[1].expand(pair[0].shape)]


RULES: dict[str, Callable[..., Any]] = {
    f"max_pool{rank}d_with_indices": partial(_max_pool_with_indices, rank) for rank in (1, 2, 3)
}
