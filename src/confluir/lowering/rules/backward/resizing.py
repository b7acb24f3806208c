"""The gradients of `interpolate`, one axis at a time: each output adds its share to the inputs that it was made of."""

from collections.abc import Callable, Sequence
from functools import partial

from confluir.dtypes import DType
from confluir.formula import Size
from confluir.ir import ops, shapes
from confluir.ir.tensor import Tensor, emit
from confluir.lowering.registry import rule
from confluir.lowering.rules.resizing import Axis, Taps, cubic_taps, linear_taps, nearest_positions, stretched_taps


def _handed_back(axis: Axis, positions: Tensor, shares: Tensor) -> Tensor:
    """The transpose of `axis.take`."""
    shape = [*shares.shape[: axis.dim], positions.numel, *shares.shape[axis.dim + positions.rank :]]
    zeros = ops.full(shapes.replaced(shape, axis.dim, axis.old), 0, shares.dtype)
    places = axis.aligned(axis.inside(positions).reshape([positions.numel]), zeros)
    return emit("scatter_add", zeros, axis.dim, places.expand(shape), shares.reshape(shape))


def _nearest(offset: float, grad: Tensor, axis: Axis) -> Tensor:
    if (times := axis.repeats()) is None:
        return _handed_back(axis, nearest_positions(offset, axis, has_shortcuts=True), grad)
    return grad.reshape([*grad.shape[: axis.dim], axis.old, times, *grad.shape[axis.dim + 1 :]]).sum(axis.dim + 1)


def _filtered(taps: Callable[[Axis, DType], Taps], grad: Tensor, axis: Axis) -> Tensor:
    columns = zip(*taps(axis, grad.dtype), strict=True)
    positions, weights = (ops.cat([part.unsqueeze(1) for part in column], 1) for column in columns)
    return _handed_back(axis, positions, grad.unsqueeze(axis.dim + 1) * axis.aligned(weights, grad))


def _antialiased(radius: int, grad: Tensor, axis: Axis) -> Tensor:
    positions, weights, counts = stretched_taps(radius, axis, grad.dtype)
    shares = grad.unsqueeze(axis.dim + 1) * axis.aligned(weights, grad)
    return _handed_back(axis, positions, shares.where(axis.aligned(counts, grad), 0))


def _blended(
    along: Callable[[Tensor, Axis], Tensor],
    grad: Tensor,
    _: Sequence[Size],
    shape: Sequence[Size],
    align_corners: bool,
    *factors: float | None,
) -> Tensor:
    total = ops.widen(grad)
    for dim, factor in enumerate(factors, 2):
        total = along(total, Axis(dim, shape[dim], grad.shape[dim], factor, align_corners))
    return total.to(grad.dtype)


def _picked(
    offset: float, grad: Tensor, sizes: Sequence[Size], shape: Sequence[Size], *factors: float | None
) -> Tensor:
    return _blended(partial(_nearest, offset), grad, sizes, shape, False, *factors)


for _rank, _name in enumerate(("linear1d", "bilinear2d", "trilinear3d"), 1):
    rule(f"aten.upsample_nearest{_rank}d_backward")(partial(_picked, 0))
    rule(f"aten._upsample_nearest_exact{_rank}d_backward")(partial(_picked, 0.5))
    rule(f"aten.upsample_{_name}_backward")(partial(_blended, partial(_filtered, linear_taps)))
rule("aten.upsample_bicubic2d_backward")(partial(_blended, partial(_filtered, cubic_taps)))
rule("aten._upsample_bilinear2d_aa_backward")(partial(_blended, partial(_antialiased, 1)))
rule("aten._upsample_bicubic2d_aa_backward")(partial(_blended, partial(_antialiased, 2)))
