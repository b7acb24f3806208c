"""The gradients of `grid_sample`. That of the grid samples the image again, with one axis's weights differentiated."""

import itertools
import math
from collections.abc import Sequence

from confluir.ir import ops
from confluir.ir.tensor import Tensor, emit
from confluir.lowering.registry import rule
from confluir.lowering.rules.grid_sample import CUBIC, NEAREST, REFLECTION, ZEROS, Axis, Tap, axes_of, locate, sample
from confluir.lowering.rules.resized_axis import CUBIC_SHARPNESS


@rule("aten.grid_sampler_2d_backward", "aten.grid_sampler_3d_backward")
def grid_sample_backward(
    grad: Tensor, x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool, wanted: Sequence[bool]
) -> list[Tensor | None]:
    axes = axes_of(grid, x.shape[2:], padding, align_corners)
    taps = [axis.taps(mode) for axis in axes]
    grad = ops.widen(grad).reshape([*x.shape[:2], math.prod(grid.shape[1:-1])])

    def along(number: int) -> Tensor:
        axis = axes[number]
        slopes = [Tap(tap.position, slope) for tap, slope in zip(taps[number], _slopes(axis, mode), strict=True)]
        per_pixel = (grad * sample(x, [*taps[:number], slopes, *taps[number + 1 :]])).sum(1)
        return (per_pixel * (axis.size - align_corners) / 2).unsqueeze(-1)

    if mode == NEAREST:
        of_grid = ops.full(grid.shape, 0, grid.dtype)
    else:
        of_grid = ops.cat([along(number) for number in reversed(range(len(axes)))], 2).reshape(grid.shape)
    return [_of_image(grad, x, taps) if wanted[0] else None, of_grid.to(grid.dtype)]


def _of_image(grad: Tensor, x: Tensor, taps: Sequence[Sequence[Tap]]) -> Tensor:
    total = ops.full([*x.shape[:2], math.prod(x.shape[2:])], 0, grad.dtype)
    for corner in itertools.product(*taps):
        inside, flat = locate(corner, x.shape[2:])
        shares = (grad * math.prod(tap.weight for tap in corner)).where(inside, 0)
        total = emit("scatter_add", total, 2, flat.expand(grad.shape), shares)
    return total.reshape(x.shape).to(x.dtype)


def _slopes(axis: Axis, mode: int) -> Sequence[Tensor | float]:
    """How the weight of each tap changes with the position."""
    if mode == CUBIC:
        return [_cubic_slope(axis.position - pixel) for pixel in axis.cubic_pixels()]
    if axis.padding == ZEROS:
        return [-1, 1]
    folded = axis.folded(axis.position)
    slope = ((folded > 0) & (folded < axis.size - 1)).to(folded.dtype)
    if axis.padding == REFLECTION:
        phase, span = axis.phase(axis.position)
        slope = slope.where((phase < span) == (axis.position >= axis.edge), -slope)
    return [-slope, slope]


def _cubic_slope(offset: Tensor) -> Tensor:
    distance = abs(offset)
    near = (3 * (CUBIC_SHARPNESS + 2) * distance - 2 * (CUBIC_SHARPNESS + 3)) * distance
    far = ((3 * distance - 10) * distance + 8) * CUBIC_SHARPNESS
    return ops.where(distance < 1, near, far) * emit("sign", offset)
