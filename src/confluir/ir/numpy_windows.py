"""Convolutions and pools in NumPy, one position of the window at a time."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from confluir.ir import shapes


def _wide(x: Any) -> Any:
    return x.value.astype(x.dtype.wide.numpy, copy=False)


def _taps(windows: Sequence[Any], counts: Sequence[int]) -> Iterator[tuple[tuple[int, ...], tuple[Any, ...]]]:
    """Each position in the window, with the elements of the padded tensor that it visits."""
    for tap in np.ndindex(*(window.size for window in windows)):
        starts = [position * window.dilation for position, window in zip(tap, windows, strict=True)]
        rows = zip(starts, counts, windows, strict=True)
        yield tap, (..., *(slice(start, start + (count - 1) * w.stride + 1, w.stride) for start, count, w in rows))


def _padded(data: Any, windows: Sequence[Any], value: Any, spare: Any = None) -> Any:
    """With room after the padding, filled with `spare`, for a last window that `ceil_mode` admits."""
    unchanged = [(0, 0)] * (data.ndim - len(windows))
    data = np.pad(data, unchanged + [(w.padding, w.padding) for w in windows], constant_values=value)
    return data if spare is None else np.pad(data, unchanged + [(0, w.stride) for w in windows], constant_values=spare)


def _convolution(out: Any, x: Any, weight: Any, bias: Any, *settings: Any) -> Any:
    stride, padding, dilation, transposed, _, groups = settings
    windows: Any = shapes.windows(x.rank - 2, weight.shape[2:], stride, padding, dilation)
    batch, filters = x.shape[0], _wide(weight).reshape(groups, -1, *weight.shape[1:])

    def mixed(matrices: Any, pixels: Any) -> Any:
        flat = pixels.reshape(batch, groups, x.shape[1] // groups, np.prod(pixels.shape[2:]))
        return (matrices @ flat).reshape(*out.shape[:2], *pixels.shape[2:])

    total = np.zeros(out.shape, filters.dtype)
    if transposed:
        total = _padded(total, windows, 0)
        for tap, where in _taps(windows, x.shape[2:]):
            total[where] += mixed(filters[(..., *tap)].swapaxes(1, 2), _wide(x))
        total = total[(..., *(slice(w.padding, w.padding + n) for w, n in zip(windows, out.shape[2:], strict=True)))]
    else:
        padded = _padded(_wide(x), windows, 0)
        for tap, where in _taps(windows, out.shape[2:]):
            total += mixed(np.ascontiguousarray(filters[(..., *tap)]), padded[where])
    return total if bias is None else total + _wide(bias).reshape(-1, *[1] * len(windows))


def _gathered(padded: Any, windows: Sequence[Any], out: Any) -> list[Any]:
    return [padded[where] for _, where in _taps(windows, out.shape[-len(windows) :])]


def _max_pool(rank: int, out: Any, x: Any, *settings: Any) -> Any:
    windows, lowest = shapes.windows(rank, *settings[:4]), x.dtype.lowest
    return reduce(np.maximum, _gathered(_padded(_wide(x), windows, lowest, lowest), windows, out))


def _max_pool_with_indices(rank: int, outs: Any, x: Any, *settings: Any) -> list[Any]:
    """The index is that of the first maximum in the window, or of the last NaN."""
    windows, best = shapes.windows(rank, *settings[:4]), _max_pool(rank, outs[0], x, *settings)
    numbered = np.arange(np.prod(x.shape[-rank:])).reshape(x.shape[-rank:])
    elements = _gathered(_padded(_wide(x), windows, 0, 0), windows, outs[0])
    found = np.full(best.shape, -1)
    for element, number in zip(elements, _gathered(_padded(numbered, windows, -1, -1), windows, outs[0]), strict=True):
        found = np.where((element != element) | ((element == best) & (found < 0)), number, found)
    return [best, found]


def _average_pool(rank: int, out: Any, x: Any, *settings: Any) -> Any:
    windows, divisor = shapes.windows(rank, *settings[:3]), settings[5] if rank > 1 else None
    counted = _padded(np.ones(x.shape[-rank:]), windows, settings[4], 0)
    total = sum(_gathered(_padded(_wide(x), windows, 0, 0), windows, out))
    return total / (divisor or sum(_gathered(counted, windows, out)))


def _adaptive_pool(_: Any, x: Any, counts: Sequence[int]) -> Any:
    data = _wide(x)
    for dim, count in enumerate(counts, x.rank - len(counts)):
        length = x.shape[dim]
        windows = [range(n * length // count, -(-(n + 1) * length // count)) for n in range(count)]
        data = np.stack([data.take(window, dim).mean(dim) for window in windows], dim)
    return data


PRIMITIVES: dict[str, Callable[..., Any]] = {"convolution": _convolution}
for _rank in (1, 2, 3):
    PRIMITIVES[f"max_pool{_rank}d"] = partial(_max_pool, _rank)
    PRIMITIVES[f"max_pool{_rank}d_with_indices"] = partial(_max_pool_with_indices, _rank)
    PRIMITIVES[f"avg_pool{_rank}d"] = partial(_average_pool, _rank)
    PRIMITIVES[f"adaptive_avg_pool{_rank}d"] = _adaptive_pool
