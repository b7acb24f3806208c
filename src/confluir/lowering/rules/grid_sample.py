"""`grid_sample` in two and three dimensions. Upstream lowers only zero padding in two, and no cubic mode."""

import itertools
import math
from typing import NamedTuple

from confluir import dtypes
from confluir.formula import Size
from confluir.ir import ops
from confluir.ir.tensor import Tensor, as_tensor, emit
from confluir.lowering.registry import rule
from confluir.lowering.rules.resizing import cubic_filter

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


class _Tap(NamedTuple):
    position: Tensor
    weight: Tensor | float


def _folded(position: Tensor, size: Size, padding: int, align_corners: bool) -> Tensor:
    """Where a position outside the image takes its value from."""
    if padding == _REFLECTION:
        edge = 0 if align_corners else -0.5
        span = ops.maximum(as_tensor(size - align_corners, position.dtype), 1)
        phase = abs(position - edge) % (span * 2)
        position = ops.minimum(phase, span * 2 - phase) + edge
    return (
        position if padding == _ZEROS else ops.minimum(position.where(position > 0, 0), size - 1)
    )  # NaN too goes to 0


def _taps(coordinate: Tensor, size: Size, mode: int, padding: int, align_corners: bool) -> list[_Tap]:
    half = as_tensor(size - align_corners, coordinate.dtype) / 2
    position = (coordinate + 1) * half - (0 if align_corners else 0.5)
    if mode == _CUBIC:
        pixels = [position.floor() + offset for offset in (-1, 0, 1, 2)]
        return [_Tap(_folded(p, size, padding, align_corners), cubic_filter(abs(position - p))) for p in pixels]
    position = _folded(position, size, padding, align_corners)
    if mode == _NEAREST:
        return [_Tap(emit("round", position), 1)]
    left = position.floor()
    return [_Tap(left, 1 - (position - left)), _Tap(left + 1, position - left)]


@rule("aten.grid_sampler", "aten.grid_sampler_2d", "aten.grid_sampler_3d")
def grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    batch, channels, *sizes = x.shape
    pixels = ops.widen(x).reshape([batch, channels, math.prod(sizes)])
    points = ops.widen(grid).reshape([batch, 1, math.prod(grid.shape[1:-1]), len(sizes)])
    # PyTorch's kernel for volumes is another one, which sends NaN to the far edge or outside, and skips what is there.
    is_volume = len(sizes) == 3
    if is_volume and padding != _ZEROS:
        is_lost = ops.isnan(points) | (ops.isinf(points) & (padding == _REFLECTION))
        points = points.where(~is_lost, 1)
    # The grid lists its coordinates innermost first.
    axes = [
        _taps(emit("select.int", points, 3, -1 - axis), size, mode, padding, align_corners)
        for axis, size in enumerate(sizes)
    ]

    def contribution(corner: tuple[_Tap, ...]) -> Tensor:
        inside, flat = as_tensor(True, dtypes.bool_), as_tensor(0, dtypes.int64)
        for (position, _), size in zip(corner, sizes, strict=True):
            inside = inside & (position >= 0) & (position < size)
            flat = flat * size + position.where(inside, 0).to(dtypes.int64)
        values = emit("gather", pixels, 2, flat.expand([batch, channels, points.shape[2]]))
        weighted = values.where(inside, 0) * math.prod(tap.weight for tap in corner)
        return weighted.where(inside, 0) if is_volume else weighted

    first, *rest = map(contribution, itertools.product(*axes))
    return sum(rest, first).reshape([batch, channels, *grid.shape[1:-1]]).to(x.dtype)
