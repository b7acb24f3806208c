"""The gradients of pools."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from confluir.formula import Size, ceildiv, product
from confluir.ir import ops, shapes
from confluir.ir.tensor import Tensor, emit
from confluir.lowering.registry import rule


def _max_pool_backward(rank: int, grad: Tensor, x: Tensor, *settings: Any) -> Tensor:
    def flat(tensor: Tensor) -> Tensor:
        return tensor.reshape([*tensor.shape[:-rank], product(tensor.shape[-rank:])])

    zeros, winners = ops.full(x.shape, 0, x.dtype), settings[-1]
    return emit("scatter_add", flat(zeros), -1, flat(winners), flat(grad)).reshape(x.shape)


def _from_windows(shares: Tensor, dim: int, windows: Tensor, covers: Tensor) -> Tensor:
    """For each position along `dim`, the sum of the shares of those in its row of `windows` that cover it."""
    last = shares.shape[dim] - 1
    covers = covers & (windows >= 0) & (windows <= last)
    picked = emit("index.Tensor", shares, [None] * dim + [ops.clamp(windows, 0, last)])
    return picked.where(covers.reshape(covers.shape + (1,) * (shares.rank - 1 - dim)), 0).sum(dim + 1)


def _average_pool_backward(rank: int, grad: Tensor, x: Tensor, *settings: Any) -> Tensor:
    count_padding, divisor = settings[4:]
    total = ops.widen(grad) if divisor is None else ops.widen(grad) / divisor
    for dim, window in enumerate(shapes.windows(rank, *settings[:3]), x.rank - rank):
        if divisor is None:
            start, margin = ops.positions(total, dim) * window.stride - window.padding, window.padding * count_padding
            total = total / (ops.minimum(start + window.size, x.shape[dim] + margin) - ops.maximum(start, -margin))
        padded = ops.arange(x.shape[dim]).unsqueeze(1) + window.padding
        windows = padded // window.stride - ops.arange(ceildiv(window.size, window.stride))
        total = _from_windows(total, dim, windows, padded < windows * window.stride + window.size)
    return total.to(x.dtype)


def _adaptive_average_pool_backward(rank: int, grad: Tensor, x: Tensor) -> Tensor:
    total = ops.widen(grad)
    for dim in range(x.rank - rank, x.rank):
        length, count = x.shape[dim], grad.shape[dim]
        start, end = _bounds(ops.positions(total, dim), length, count)
        positions = ops.arange(length).unsqueeze(1)
        overlaps = 1 if length % count == 0 else shapes.widest_window(count, length)
        windows = positions * count // length + ops.arange(overlaps)
        total = _from_windows(total / (end - start), dim, windows, _bounds(windows, length, count)[0] <= positions)
    return total.to(x.dtype)


def _bounds(window: Tensor, length: Size, count: Size) -> Sequence[Tensor]:
    return window * length // count, ((window + 1) * length + (count - 1)) // count


for _rank in (2, 3):
    _names = f"aten.max_pool{_rank}d_with_indices_backward", f"aten.adaptive_max_pool{_rank}d_backward"
    rule(*_names, f"aten.fractional_max_pool{_rank}d_backward")(partial(_max_pool_backward, _rank))
    rule(f"aten.avg_pool{_rank}d_backward")(partial(_average_pool_backward, _rank))
    rule(f"aten._adaptive_avg_pool{_rank}d_backward")(partial(_adaptive_average_pool_backward, _rank))
