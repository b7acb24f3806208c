"""Ops that read an image at positions which are data."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from functools import reduce

from confluir import dtypes
from confluir.formula import Size, maximum, product
from confluir.frontends.onnx import known
from confluir.frontends.onnx.ops.convolution import check_filters
from confluir.frontends.onnx.ops.windows import Ints, slides
from confluir.frontends.onnx.registry import converts
from confluir.ir import control, ops, shapes
from confluir.ir.tensor import Tensor, as_tensor, emit
from confluir.lowering.composites.affine_grid import affine_grid


def _column(x: Tensor, dim: int, number: int) -> Tensor:
    return emit("select.int", x, dim, number)


@converts("GridSample")
def grid_sample(x: Tensor, grid: Tensor, *, align_corners: int, mode: str, padding_mode: str) -> Tensor:
    kind = {"linear": 0, "nearest": 1, "cubic": 2}[mode.removeprefix("bi")]
    padding = {"zeros": 0, "border": 1, "reflection": 2}[padding_mode]
    real = x.dtype.wide if x.dtype.is_float else dtypes.float64
    shapes.same_size(grid.shape[-1], x.rank - 2)
    return emit("grid_sampler", x.to(real), grid, kind, padding, bool(align_corners)).to(x.dtype)


@converts("AffineGrid")
def sampling_grid(theta: Tensor, size: Tensor, *, align_corners: int) -> Tensor:
    batch, _, *lengths = known.sizes(size)
    shapes.same_size(theta.shape[1], len(lengths))
    matrices = ops.widen(theta).reshape([batch, len(lengths), len(lengths) + 1])

    def pixels(length: Size) -> Tensor:
        numbers = ops.arange(length).to(matrices.dtype)
        # A single pixel cannot lie on both corners, and ONNX Runtime puts it on the far one.
        return numbers.where(as_tensor(length, dtypes.int64) != 1, 0.5) if align_corners else numbers

    return affine_grid(matrices, lengths, bool(align_corners), pixels, maximum).to(theta.dtype)


def _corners(x: Tensor, leading: Sequence[Tensor], points: Sequence[Tensor]) -> Iterator[Tensor]:
    """The terms of a linear interpolation in the last dimensions, with zeros around `x`."""
    sides = [[(at.floor(), 1 - (at - at.floor())), (at.floor() + 1, at - at.floor())] for at in points]
    for corner in itertools.product(*sides):
        pairs = list(zip((at for at, _ in corner), x.shape[len(leading) :], strict=True))
        inside = [(at >= 0) & (at < length) for at, length in pairs]
        places = [at.where(is_inside, 0).to(dtypes.int64) for (at, _), is_inside in zip(pairs, inside, strict=True)]
        weighed = emit("index.Tensor", x, [*leading, *places]) * reduce(operator.mul, [weight for _, weight in corner])
        yield weighed.where(reduce(operator.and_, inside), 0)


def _along(dim: int, rank: int, count: Size) -> Tensor:
    return ops.arange(count).reshape([count, *[1] * (rank - 1 - dim)])


@converts("DeformConv")
def deformable_convolution(
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int,
    offset_group: int,
    dilations: Ints = None,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    check_filters(x, weight, group, kernel_shape)
    moves, kernel = slides(x.shape[2:], weight.shape[2:], strides, dilations, pads), weight.shape[2:]
    (batch, channels), counts, spatial = x.shape[:2], [move.count for move in moves], len(moves)
    # Samples are laid out as [batch, offset group, channel, *kernel, *counts].
    rank, image = 3 + 2 * spatial, ops.widen(x).reshape([batch, offset_group, channels // offset_group, *x.shape[2:]])
    shifts = ops.widen(offset).reshape([batch, offset_group, 1, *kernel, spatial, *counts])
    points = [
        _column(shifts, 3 + spatial, dim)
        + (_along(3 + dim, rank, m.size) * m.dilation + _along(3 + spatial + dim, rank, m.count) * m.stride - m.before)
        for dim, m in enumerate(moves)
    ]
    samples = reduce(operator.add, _corners(image, [_along(dim, rank, image.shape[dim]) for dim in range(3)], points))
    if mask is not None:
        samples = samples * ops.widen(mask).reshape([batch, offset_group, 1, *kernel, *counts])
    filters, depth = weight.shape[0], product(weight.shape[1:])
    columns = samples.reshape([batch, group, depth, product(counts)])
    total = (ops.widen(weight).reshape([group, filters // group, depth]) @ columns).reshape([batch, filters, *counts])
    return (total if bias is None else total + bias.reshape([filters, *[1] * spatial])).to(x.dtype)


# Regions are sampled as [region, channel, row of bins, column of bins, row in the bin, column in the bin].


def _per_region(values: Tensor) -> Tensor:
    return values.reshape([values.numel, 1, 1, 1, 1, 1])


def _planes(x: Tensor, images: Tensor) -> list[Tensor]:
    if x.rank != 4:
        raise ValueError(f"expected a batch of images, got {x}")
    ops.require_all(images >= 0, "a region's batch index is negative")
    return [_per_region(images.to(dtypes.int64)), _along(1, 6, x.shape[1])]


def _widest(counts: Tensor) -> Size:
    return control.measure(ops.pad(counts.reshape([counts.numel]).to(dtypes.int64), [1], [0], 1).amax(), 1)


@converts("RoiAlign")
def roi_align(
    x: Tensor,
    rois: Tensor,
    images: Tensor,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Tensor:
    shift = {"half_pixel": 0.5, "output_half_pixel": 0}[coordinate_transformation_mode]
    edges, planes = ops.widen(rois).reshape([images.numel, 4]) * spatial_scale - shift, _planes(x, images)
    control.check((~(abs(edges) < 1 << 24)).sum() == 0, "a region's corner is NaN or too far out")
    points, counts, used, inside = [], [], [], []
    for dim, bins in enumerate((output_height, output_width)):
        start, end = (_per_region(_column(edges, 1, side + 1 - dim)) for side in (0, 2))
        extent, length = (end - start if shift else ops.maximum(end - start, 1)) / bins, x.shape[2 + dim]
        count = as_tensor(sampling_ratio, extent.dtype) if sampling_ratio > 0 else ops.maximum(emit("ceil", extent), 0)
        taps = _along(4 + dim, 6, sampling_ratio if sampling_ratio > 0 else _widest(count)).to(extent.dtype)
        at = start + _along(2 + dim, 6, bins) * extent + (taps + 0.5) * extent / ops.maximum(count, 1)
        points.append(ops.clamp(at, 0, length - 1))
        counts.append(count)
        used.append(taps < count)
        inside.append((at >= -1) & (at <= length))
    combine = {"avg": operator.add, "max": ops.maximum}[mode]  # the maximum is that of the corners' terms
    samples = reduce(combine, _corners(ops.widen(x), planes, points)).where(inside[0] & inside[1], 0)
    count = counts[0] * counts[1]
    if mode == "avg":
        pooled = samples.where(used[0] & used[1], 0).sum([4, 5], keepdim=True) / ops.maximum(count, 1)
    else:
        pooled = samples.where(used[0] & used[1], -math.inf).amax([4, 5], keepdim=True).where(count > 0, 0)
    return pooled.reshape(pooled.shape[:4]).to(x.dtype)


@converts("MaxRoiPool")
def max_roi_pool(x: Tensor, rois: Tensor, *, pooled_shape: list[int], spatial_scale: float) -> Tensor:
    rois = ops.widen(rois).reshape([rois.shape[0], 5])
    edges = emit("trunc", rois * spatial_scale + emit("sign", rois) * 0.5)  # halves are rounded away from zero
    places, is_filled = [], []
    for dim, (bins, length) in enumerate(zip(pooled_shape, x.shape[2:], strict=True)):
        start, end = (_per_region(_column(edges, 1, side + 2 - dim)) for side in (0, 2))
        extent, number = ops.maximum(end - start + 1, 1) / bins, _along(2 + dim, 6, bins)
        bounds = (number * extent).floor(), emit("ceil", (number + 1) * extent)
        low, high = (ops.clamp((bound + start).to(dtypes.int64), 0, length) for bound in bounds)
        # A narrow bin repeats its last element.
        places.append(ops.maximum(ops.minimum(low + _along(4 + dim, 6, _widest(high - low)), high - 1), 0))
        is_filled.append(high > low)
    samples = emit("index.Tensor", x, [*_planes(x, _column(rois, 1, 0)), *places])
    pooled = samples.amax([4, 5], keepdim=True).where(is_filled[0] & is_filled[1], 0)
    return pooled.reshape(pooled.shape[:4])
