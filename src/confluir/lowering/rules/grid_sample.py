"""`grid_sample` in two and three dimensions. Upstream lowers only zero padding in two, and no cubic mode."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from confluir import dtypes
from confluir.formula import Size
from confluir.ir import ops
from confluir.ir.tensor import Tensor, as_tensor, emit
from confluir.lowering.registry import rule
from confluir.lowering.rules.resized_axis import cubic_filter

LINEAR, NEAREST, CUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)


class Tap(NamedTuple):
    position: Tensor
    weight: Tensor | float


class Axis(NamedTuple):
    """One dimension of the image, and where along it each point of the grid lies, in pixels."""

    position: Tensor
    size: Size
    padding: int
    align_corners: bool

    def phase(self, position: Tensor) -> tuple[Tensor, Tensor]:
        """How far along the image and its mirror image a position is, and where the first of these ends."""
        span = ops.maximum(as_tensor(self.size - self.align_corners, position.dtype), 1)
        return abs(position - self.edge) % (span * 2), span

    @property
    def edge(self) -> float:
        return 0 if self.align_corners else -0.5

    def folded(self, position: Tensor) -> Tensor:
        """Where a position outside the image takes its value from."""
        if self.padding == ZEROS:
            return position
        if self.padding == REFLECTION:
            phase, span = self.phase(position)
            position = ops.minimum(phase, span * 2 - phase) + self.edge
        return ops.minimum(position.where(position > 0, 0), self.size - 1)  # NaN too goes to 0

    def cubic_pixels(self) -> list[Tensor]:
        return [self.position.floor() + offset for offset in (-1, 0, 1, 2)]

    def taps(self, mode: int) -> list[Tap]:
        if mode == CUBIC:
            return [Tap(self.folded(pixel), cubic_filter(abs(self.position - pixel))) for pixel in self.cubic_pixels()]
        position = self.folded(self.position)
        if mode == NEAREST:
            return [Tap(emit("round", position), 1)]
        left = position.floor()
        return [Tap(left, 1 - (position - left)), Tap(left + 1, position - left)]


def axes_of(grid: Tensor, sizes: Sequence[Size], padding: int, align_corners: bool) -> list[Axis]:
    """The positions have the shape `[batch, 1, points]`."""
    points = ops.widen(grid).reshape([grid.shape[0], 1, math.prod(grid.shape[1:-1]), len(sizes)])
    # PyTorch's kernel for volumes is another one, which sends NaN to the far edge or outside, and skips what is there.
    if len(sizes) == 3 and padding != ZEROS:
        is_lost = ops.isnan(points) | (ops.isinf(points) & (padding == REFLECTION))
        points = points.where(~is_lost, 1)

    def axis(number: int, size: Size) -> Axis:
        coordinate = emit("select.int", points, 3, -1 - number)  # the grid lists them innermost first
        half = as_tensor(size - align_corners, coordinate.dtype) / 2
        return Axis((coordinate + 1) * half - (0 if align_corners else 0.5), size, padding, align_corners)

    return [axis(number, size) for number, size in enumerate(sizes)]


def locate(corner: Sequence[Tap], sizes: Sequence[Size]) -> tuple[Tensor, Tensor]:
    """Whether the pixel is in the image; and its place in the flattened image, which is valid even if not."""
    inside, flat = as_tensor(True, dtypes.bool_), as_tensor(0, dtypes.int64)
    for (position, _), size in zip(corner, sizes, strict=True):
        inside = inside & (position >= 0) & (position < size)
        flat = flat * size + position.where(inside, 0).to(dtypes.int64)
    return inside, flat


def sample(x: Tensor, taps: Sequence[Sequence[Tap]]) -> Tensor:
    """The weighted sum over each choice of one tap for each axis, as `[batch, channels, points]`."""
    batch, channels, *sizes = x.shape
    pixels = ops.widen(x).reshape([batch, channels, math.prod(sizes)])

    def contribution(corner: tuple[Tap, ...]) -> Tensor:
        inside, flat = locate(corner, sizes)
        values = emit("gather", pixels, 2, flat.expand([batch, channels, flat.shape[2]]))
        weighted = values.where(inside, 0) * math.prod(tap.weight for tap in corner)
        return weighted.where(inside, 0) if len(sizes) == 3 else weighted

    first, *rest = map(contribution, itertools.product(*taps))
    return sum(rest, first)


@rule("aten.grid_sampler", "aten.grid_sampler_2d", "aten.grid_sampler_3d")
def grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    taps = [axis.taps(mode) for axis in axes_of(grid, x.shape[2:], padding, align_corners)]
    return sample(x, taps).reshape([*x.shape[:2], *grid.shape[1:-1]]).to(x.dtype)
