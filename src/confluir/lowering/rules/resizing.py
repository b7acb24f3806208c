"""`interpolate`, one axis at a time.

torch's decompositions branch on dynamic sizes, and upstream's lowering covers few modes. Source positions are
computed in the precision that PyTorch uses, so that they round to the same pixels.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from confluir import dtypes
from confluir.dtypes import DType
from confluir.errors import UnsupportedError
from confluir.formula import Size, ceildiv, maximum
from confluir.ir import ops, shapes
from confluir.ir.tensor import Tensor, as_tensor, emit
from confluir.lowering.registry import rule


@dataclass(frozen=True)
class _Axis:
    dim: int
    old: Size
    new: Size
    factor: float | None
    align_corners: bool

    def step(self, dtype: DType) -> Tensor:
        """The distance in the input between neighbouring outputs."""
        if self.align_corners:
            return as_tensor(self.old - 1, dtype) / maximum(self.new - 1, 1) * (as_tensor(self.new, dtype) > 1)
        return as_tensor(1 / self.factor, dtype) if self.factor else as_tensor(self.old, dtype) / self.new

    def sources(self, dtype: DType) -> Tensor:
        outputs = ops.arange(self.new).to(dtype)
        return outputs * self.step(dtype) if self.align_corners else (outputs + 0.5) * self.step(dtype) - 0.5

    def grows_by(self, times: int) -> Tensor:
        return as_tensor(self.new - times * self.old, dtypes.int64) == 0

    def take(self, x: Tensor, positions: Tensor) -> Tensor:
        inside = ops.clamp(positions.to(dtypes.int64), 0, self.old - 1)
        taken = emit("index_select", x, self.dim, inside.reshape([inside.numel]))
        return taken.reshape([*x.shape[: self.dim], *positions.shape, *x.shape[self.dim + 1 :]])

    def weigh(self, x: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
        return self.take(x, positions) * self.aligned(weights, x)

    def aligned(self, values: Tensor, x: Tensor) -> Tensor:
        """`values`, ready to broadcast against what is taken from `x`."""
        return values.reshape(values.shape + (1,) * (x.rank - 1 - self.dim))


def _nearest(offset: float, x: Tensor, axis: _Axis) -> Tensor:
    times = axis.new // axis.old
    if isinstance(times, int) and axis.new == times * axis.old and axis.factor in (None, times):
        repeated = x.unsqueeze(axis.dim + 1)
        repeated = repeated.expand(shapes.replaced(repeated.shape, axis.dim + 1, times))
        return repeated.reshape(shapes.replaced(x.shape, axis.dim, axis.new))
    outputs = ops.arange(axis.new)
    positions = ((outputs.to(dtypes.float32) + offset) * axis.step(dtypes.float32)).to(dtypes.int64)
    if axis.factor and not offset and x.rank > 3:  # PyTorch then disregards the factor
        positions = ops.where(axis.grows_by(1), outputs, ops.where(axis.grows_by(2), outputs // 2, positions))
    return axis.take(x, positions)


def _linear(x: Tensor, axis: _Axis) -> Tensor:
    sources = ops.where(axis.grows_by(1), ops.arange(axis.new).to(x.dtype), ops.maximum(axis.sources(x.dtype), 0))
    left = sources.floor()
    right = ops.where(axis.grows_by(1), left, left + 1)
    return axis.weigh(x, left, 1 - (sources - left)) + axis.weigh(x, right, sources - left)


def cubic_filter(distance: Tensor, sharpness: float = -0.75) -> Tensor:
    """Keys's kernel, for a distance that is not negative."""
    near = ((sharpness + 2) * distance - (sharpness + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * sharpness
    return ops.where(distance < 1, near, ops.where(distance >= 2, 0, far))


def _cubic(x: Tensor, axis: _Axis) -> Tensor:
    sources = axis.sources(x.dtype)
    taps = [sources.floor() + offset for offset in (-1, 0, 1, 2)]
    first, *rest = (axis.weigh(x, tap, cubic_filter(abs(sources - tap))) for tap in taps)
    return sum(rest, first)


def _antialiased(radius: int, kernel: Callable[[Tensor], Tensor], x: Tensor, axis: _Axis) -> Tensor:
    """When shrinking, the kernel is stretched to cover every input."""
    if axis.new == axis.old:
        return x
    step = axis.step(x.dtype)
    stretch = ops.maximum(step, 1)
    centres = ((ops.arange(axis.new).to(x.dtype) + 0.5) * step).unsqueeze(1)
    widest = 2 * radius * ceildiv(axis.old, maximum(axis.new - axis.align_corners, 1)) + 1
    taps = ops.maximum((centres - stretch * radius + 0.5).floor(), 0) + ops.arange(widest).to(x.dtype)
    end = ops.minimum((centres + stretch * radius + 0.5).floor(), axis.old)
    weights = kernel(abs(taps - centres + 0.5) / stretch).where(taps < end, 0)
    weighed = axis.weigh(x, taps, weights / weights.sum(1, keepdim=True))
    filtered = weighed.where(axis.aligned(taps < end, x), 0).sum(axis.dim + 1)  # an infinity times 0 would be NaN
    return (
        filtered if axis.factor is None else ops.where(axis.grows_by(1), axis.take(x, ops.arange(axis.new)), filtered)
    )


def _resize(
    along: Callable[[Tensor, _Axis], Tensor],
    x: Tensor,
    sizes: Sequence[Size] | None,
    align_corners: bool,
    *factors: Sequence[float] | float | None,
) -> Tensor:
    """The `vec` overloads pass one list of factors, and the others one factor for each axis."""
    listed: list = factors[0] if isinstance(factors[0], list) else list(factors) * ((x.rank - 2) // len(factors))
    for dim in reversed(range(2, x.rank)):
        old, factor = x.shape[dim], listed[dim - 2]
        new = shapes.scaled(old, factor) if sizes is None else sizes[dim - 2]
        for size in (old, new):
            shapes.require(size - 1, f"a size of {size} to be at least 1, to interpolate")
        x = along(x, _Axis(dim, old, new, factor, align_corners))
    return x


def _pick(offset: float, x: Tensor, sizes: Sequence[Size] | None, *factors: Sequence[float] | float | None) -> Tensor:
    return _resize(partial(_nearest, offset), x, sizes, False, *factors)


def _blend(along: Callable[[Tensor, _Axis], Tensor], x: Tensor, *settings: object) -> Tensor:
    if not x.dtype.is_float:
        raise UnsupportedError("PyTorch blends integers in a fixed point of its own; convert them to float first")
    return _resize(along, ops.widen(x), *settings).to(x.dtype)  # type: ignore[arg-type]


def _overloads(*names: str) -> list[str]:
    return [f"aten.{name}{overload}" for name in names for overload in ("", ".vec")]


for _rank in (1, 2, 3):
    rule(*_overloads(f"upsample_nearest{_rank}d"))(partial(_pick, 0))
    rule(*_overloads(f"_upsample_nearest_exact{_rank}d"))(partial(_pick, 0.5))
rule(*_overloads("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"))(partial(_blend, _linear))
rule(*_overloads("upsample_bicubic2d"))(partial(_blend, _cubic))
rule(*_overloads("_upsample_bilinear2d_aa"))(
    partial(_blend, partial(_antialiased, 1, lambda distance: ops.maximum(1 - distance, 0)))
)
rule(*_overloads("_upsample_bicubic2d_aa"))(
    partial(_blend, partial(_antialiased, 2, partial(cubic_filter, sharpness=-0.5)))
)
