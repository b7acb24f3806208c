"""Upstream miscounts windows that reach into the padding, so it is given none that do."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from confluir.formula import Size, maximum, product
from confluir.ir import ops, shapes
from confluir.ir.builder import active_builder
from confluir.ir.tensor import Tensor, emit


def overhangs(x: Tensor, windows: Sequence[shapes.Window], ceil_mode: bool) -> list[Size]:
    """How far the last window reaches past the end of each dimension."""
    pairs = zip(windows, x.shape[-len(windows) :], strict=True)
    return [maximum((w.positions(n, ceil_mode) - 1) * w.stride + w.span - w.padding - n, 0) for w, n in pairs]


def _batched(pool: Callable[..., Tensor], rank: int, x: Tensor, *settings: Any) -> Tensor:
    result = pool(rank, x if x.rank == rank + 2 else x.unsqueeze(0), *settings)
    return result.reshape(result.shape[-x.rank :])


def _max_pool(rank: int, x: Tensor, *settings: Any) -> Tensor:
    windows = shapes.windows(rank, *settings[:4])
    sizes, strides, padding, dilations = (list(column) for column in zip(*windows, strict=True))
    if settings[4]:
        x, padding = ops.pad(x, padding, overhangs(x, windows, True), x.dtype.lowest), [0] * rank
    return emit(f"max_pool{rank}d", x, sizes, strides, padding, dilations, False)


def _average_pool(rank: int, x: Tensor, *settings: Any) -> Tensor:
    windows = shapes.windows(rank, *settings[:3])
    sizes, strides, padding, _ = (list(column) for column in zip(*windows, strict=True))
    ceil_mode, count_padding, divisor = settings[3], settings[4], settings[5] if rank > 1 else None
    after = overhangs(x, windows, ceil_mode)

    def average(padded: Tensor) -> Tensor:
        return emit(f"avg_pool{rank}d", padded, sizes, strides, [0] * rank)

    result = average(ops.pad(ops.widen(x), padding, after))
    if divisor:
        result *= product(sizes) / divisor
    elif ceil_mode or (any(padding) and not count_padding):
        counted = ops.full([1] * (x.rank - rank) + list(x.shape[-rank:]), 1, result.dtype)
        counted = ops.pad(counted, padding, padding, int(count_padding))
        beyond = [maximum(reach - margin, 0) for reach, margin in zip(after, padding, strict=True)]
        result /= average(ops.pad(counted, [0] * rank, beyond))
    return result.to(x.dtype)


def _adaptive_average_pool(x: Tensor, counts: Sequence[Size]) -> Any:
    """One dimension at a time: a mean if the windows tile it, else a product with a matrix of weights."""
    pairs = list(zip(x.shape[-len(counts) :], counts, strict=True))
    if not all(isinstance(count, int) and (n % count == 0 or isinstance(n, int)) for n, count in pairs):
        return NotImplemented
    result = ops.widen(x)
    for dim, (length, count) in enumerate(pairs, x.rank - len(counts)):
        if length % count == 0:
            split = [*result.shape[:dim], count, length // count, *result.shape[dim + 1 :]]
            total = result.sum(dim, keepdim=True) if count == 1 else result.reshape(split).sum(dim + 1)
            result = total / (length // count)
        else:
            weights = active_builder.get().literal(_window_weights(int(length), int(count)).astype(result.dtype.numpy))
            result = (result.transpose(dim, -1) @ weights).transpose(dim, -1)
    return result.to(x.dtype)


def _window_weights(length: int, count: int) -> np.ndarray:
    weights = np.zeros((length, count))
    for window in range(count):
        weights[window * length // count : -(-(window + 1) * length // count), window] = 1
    return weights / weights.sum(axis=0)


RULES: dict[str, Callable[..., Any]] = {
    **{f"max_pool{rank}d": partial(_batched, _max_pool, rank) for rank in (1, 2, 3)},
    **{f"avg_pool{rank}d": partial(_batched, _average_pool, rank) for rank in (1, 2, 3)},
    **{f"adaptive_avg_pool{rank}d": _adaptive_average_pool for rank in (1, 2, 3)},
}
