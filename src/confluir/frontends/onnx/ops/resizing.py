"""Resize and Upsample, one axis at a time.

Sizes and source positions are computed in f32, as ONNX Runtime does, so that they round to the same pixels.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from confluir import dtypes
from confluir.dtypes import DType
from confluir.formula import Size, ceildiv, maximum
from confluir.frontends.onnx import known
from confluir.frontends.onnx.builder import current_builder, tensor
from confluir.frontends.onnx.registry import converts
from confluir.ir import control, ops, scans, shapes
from confluir.ir.tensor import Tensor, as_tensor, emit
from confluir.lowering.rules.resized_axis import ResizedAxis, cubic_filter, linear_filter

_CROP = "tf_crop_and_resize"
_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "floor": Tensor.floor,
    "ceil": partial(emit, "ceil"),
    "round_prefer_floor": lambda at: at.floor() + (at - at.floor() > 0.5).to(at.dtype),
    "round_prefer_ceil": lambda at: at.floor() + (at - at.floor() >= 0.5).to(at.dtype),
}
# With these, enlarging by a whole factor repeats each element.
_REPEATING = {("asymmetric", "floor"), ("tf_half_pixel_for_nn", "floor")} | {
    (mapping, rounding)
    for mapping in ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")
    for rounding in ("round_prefer_floor", "round_prefer_ceil")
}


@dataclass(frozen=True)
class _Axis(ResizedAxis):
    factor: Tensor | float | None = None  # None stands for new / old

    @property
    def times(self) -> int | None:
        """The factor, if it is a whole number."""
        candidates = range(1, 33) if self.factor is None else [self.factor] if isinstance(self.factor, float) else []
        return next((int(n) for n in candidates if n % 1 == 0 and self.new == int(n) * self.old), None)

    def scale(self, dtype: DType) -> Tensor:
        return as_tensor(self.new, dtype) / self.old if self.factor is None else as_tensor(self.factor, dtype)

    def sources(self, mapping: str, dtype: DType, crop: Sequence[Tensor]) -> Tensor:
        """Where in the input each output lies."""
        outputs, scale = ops.arange(self.new).to(dtype), self.scale(dtype)
        old, new = as_tensor(self.old, dtype), as_tensor(self.new, dtype)
        match mapping:
            case "half_pixel":
                return (outputs + 0.5) / scale - 0.5
            case "half_pixel_symmetric":
                return old / 2 * (1 - new / (scale * old)) + (outputs + 0.5) / scale - 0.5
            case "pytorch_half_pixel":
                return ((outputs + 0.5) / scale - 0.5).where(new > 1, 0)
            case "tf_half_pixel_for_nn":
                return (outputs + 0.5) / scale
            case "asymmetric":
                return outputs / scale
            case "align_corners":
                return outputs * (old - 1) / ops.maximum(new - 1, 1)
            case "tf_crop_and_resize" if crop:
                start, end = (edge.to(dtype) for edge in crop)
                spread = start * (old - 1) + outputs * (end - start) * (old - 1) / (new - 1)
                return spread.where(new > 1, (start + end) * (old - 1) / 2)
        raise ValueError(f"it has no roi for {_CROP}" if mapping == _CROP else f"there is no mode {mapping!r}")


@dataclass(frozen=True)
class _Filter:
    radius: int
    weigh: Callable[[Tensor], Tensor]
    excludes_outside: bool

    def plain(self, x: Tensor, axis: _Axis, sources: Tensor) -> Tensor:
        taps = [sources.floor() + offset for offset in range(1 - self.radius, 1 + self.radius)]
        weights = [self._weights(axis, tap, abs(sources - tap)) for tap in taps]
        if self.excludes_outside:
            total = reduce(Tensor.__add__, weights)
            weights = [weight / total for weight in weights]
        return axis.blend(x, zip(taps, weights, strict=True))

    def antialiased(self, x: Tensor, axis: _Axis, sources: Tensor) -> Tensor:
        """When shrinking, the filter is stretched to cover every input."""
        # A size that was rounded up lets the stretch exceed old / new.
        stretch = ceildiv(2 * axis.old, maximum(2 * axis.new - isinstance(axis.factor, Tensor), 1))
        reach, centres = self.radius * stretch, sources.unsqueeze(1)
        taps = centres.floor() + (ops.arange(2 * reach) + (1 - reach)).to(x.dtype)
        distances = abs(centres - taps) * ops.minimum(axis.scale(x.dtype), 1)
        weights = self._weights(axis, taps, distances)
        return axis.blend_rows(x, taps, weights / weights.sum(1, keepdim=True), distances < self.radius)

    def _weights(self, axis: _Axis, taps: Tensor, distances: Tensor) -> Tensor:
        weights = self.weigh(distances)
        return weights.where((taps >= 0) & (taps < axis.old), 0) if self.excludes_outside else weights


def _by_scale(dim: int, old: Size, scale: Tensor) -> _Axis:
    value = known.peek(scale)
    if value is None:
        control.check(scale > 0, "a scale is not positive")
        return _Axis(dim, old, control.measure((scale * old).to(dtypes.int64), 0), scale)
    factor = float(value)
    if not 0 < factor < 1 << 31:
        raise ValueError(f"it cannot scale by {factor}")
    if isinstance(old, int):
        return _Axis(dim, old, int(np.float32(old) * np.float32(factor)), factor)
    if (factor * 64).is_integer():  # the product is exact in f32
        return _Axis(dim, old, old * int(factor) if factor.is_integer() else old * int(factor * 64) // 64, factor)
    return _Axis(dim, old, control.measure((scale * old).to(dtypes.int64), 0), factor)


def _by_sizes(x: Tensor, dims: Sequence[int], sizes: Tensor, policy: str) -> list[_Axis]:
    axes = [_Axis(dim, x.shape[dim], new) for dim, new in zip(dims, known.sizes(sizes), strict=True)]
    if policy == "stretch":
        return axes
    choose = {"not_larger": ops.minimum, "not_smaller": ops.maximum}[policy]
    scale = reduce(choose, [axis.scale(dtypes.float32) for axis in axes])
    rounded = [_ROUNDINGS["round_prefer_ceil"](scale * axis.old).to(dtypes.int64) for axis in axes]
    return [_Axis(a.dim, a.old, known.sizes(new)[0], scale) for a, new in zip(axes, rounded, strict=True)]


def _axes(x: Tensor, dims: Sequence[int], scales: Tensor | None, sizes: Tensor | None, policy: str) -> list[_Axis]:
    scales, sizes = (None if given is None or given.numel == 0 else given for given in (scales, sizes))
    if sizes is not None and scales is None:
        return _by_sizes(x, dims, sizes, policy)
    if scales is None or sizes is not None or len(set(dims)) != len(dims):
        raise ValueError("it needs either scales or sizes, for distinct axes")
    # Scales that are computed stay dynamic. An input is fixed, or even the channels' number would depend on data.
    scales = (tensor(known.value(scales)) if scales in current_builder().inputs else scales).reshape([len(dims)])
    return [_by_scale(dim, x.shape[dim], scans.row(scales, n)) for n, dim in enumerate(dims)]


@converts("Resize")
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    mode: str,
    version: int,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "asymmetric",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    nearest_mode: str = "floor",
) -> Tensor:
    roi, scales = (None, roi) if version < 11 else (roi, scales)
    dims, mapping = [x.axis(axis) for axis in axes or range(x.rank)], coordinate_transformation_mode
    if mode not in ("nearest", "linear", "bilinear", "cubic"):
        raise ValueError(f"there is no mode {mode!r}")
    blend = _Filter(1, linear_filter, bool(exclude_outside))
    if mode == "cubic":
        blend = _Filter(2, partial(cubic_filter, sharpness=cubic_coeff_a), bool(exclude_outside))
    real = dtypes.float64 if x.dtype is dtypes.float64 or (x.dtype.is_integer and x.dtype.bits > 16) else dtypes.float32
    result, inside = x if mode == "nearest" else x.to(real), []
    edges = roi.reshape([2, len(dims)]) if mapping == _CROP and roi is not None else None
    for number, axis in reversed(list(enumerate(_axes(x, dims, scales, sizes, keep_aspect_ratio_policy)))):
        crop = [] if edges is None else [scans.row(scans.row(edges, side), number) for side in (0, 1)]
        is_whole = [known.peek(edge) for edge in crop] == [0, 1] if mapping == _CROP else "for_nn" not in mapping
        if axis.times == 1 and is_whole:
            continue
        shapes.require(maximum(axis.old - 1, -axis.new), f"a size of {axis.old} to be at least 1, to resize it")
        sources = axis.sources(mapping, dtypes.float32 if mode == "nearest" else real, crop)
        inside += [axis.aligned((sources >= 0) & (sources <= axis.old - 1), x)] if crop else []
        if mode != "nearest":
            result = (blend.antialiased if antialias else blend.plain)(result, axis, sources)
        elif axis.times and (mapping, nearest_mode) in _REPEATING:
            result = axis.repeat(result, axis.times)
        else:
            rounded = _ROUNDINGS[nearest_mode](sources)
            if version < 11:  # ONNX Runtime rounds up where it shrinks, and the specification is silent
                rounded = rounded.where(axis.scale(dtypes.float32) >= 1, _ROUNDINGS["ceil"](sources))
            result = axis.take(result, rounded)
    for condition in inside:
        result = result.where(condition, as_tensor(extrapolation_value, dtypes.float32).to(result.dtype))
    if result.dtype.is_float and x.dtype.is_integer:
        result = ops.clamp(emit("round", result), float(x.dtype.lowest), float(x.dtype.highest))
    return result.to(x.dtype)


@converts("Upsample")
def upsample(x: Tensor, scales: Tensor | list[float], *, mode: str) -> Tensor:
    return resize(
        x, scales if isinstance(scales, Tensor) else tensor(np.array(scales, np.float32)), mode=mode, version=10
    )
