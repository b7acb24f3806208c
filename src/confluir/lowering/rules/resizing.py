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
from confluir.ir.tensor import Tensor, as_tensor
from confluir.lowering.registry import rule
from confluir.lowering.rules.resized_axis import ResizedAxis, cubic_filter, linear_filter


@dataclass(frozen=True)
class Axis(ResizedAxis):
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

    def repeats(self) -> int | None:
        """How often the nearest neighbour repeats each element, if that is the same for all."""
        times = self.new // self.old
        is_even = isinstance(times, int) and self.new == times * self.old and self.factor in (None, times)
        return times if isinstance(times, int) and is_even else None


Taps = list[tuple[Tensor, Tensor]]  # positions in the input and their weights, each with an element for each output


def nearest_positions(offset: float, axis: Axis, *, has_shortcuts: bool) -> Tensor:
    outputs = ops.arange(axis.new)
    positions = ((outputs.to(dtypes.float32) + offset) * axis.step(dtypes.float32)).to(dtypes.int64)
    if axis.factor and not offset and has_shortcuts:  # PyTorch then disregards the factor
        positions = ops.where(axis.grows_by(1), outputs, ops.where(axis.grows_by(2), outputs // 2, positions))
    return positions


def _nearest(offset: float, x: Tensor, axis: Axis) -> Tensor:
    if (times := axis.repeats()) is None:
        return axis.take(x, nearest_positions(offset, axis, has_shortcuts=x.rank > 3))
    return axis.repeat(x, times)


def linear_taps(axis: Axis, dtype: DType) -> Taps:
    sources = ops.where(axis.grows_by(1), ops.arange(axis.new).to(dtype), ops.maximum(axis.sources(dtype), 0))
    left = sources.floor()
    return [(left, 1 - (sources - left)), (ops.where(axis.grows_by(1), left, left + 1), sources - left)]


def cubic_taps(axis: Axis, dtype: DType) -> Taps:
    sources = axis.sources(dtype)
    positions = [sources.floor() + offset for offset in (-1, 0, 1, 2)]
    return [(position, cubic_filter(abs(sources - position))) for position in positions]


def _filtered(taps: Callable[[Axis, DType], Taps], x: Tensor, axis: Axis) -> Tensor:
    return axis.blend(x, taps(axis, x.dtype))


def stretched_taps(radius: int, axis: Axis, dtype: DType) -> tuple[Tensor, Tensor, Tensor]:
    """For each output, a row of positions, of their weights, and of whether they count.

    When shrinking, the kernel is stretched to cover every input. A radius of 1 is linear, and one of 2 cubic.
    """
    step = axis.step(dtype)
    stretch = ops.maximum(step, 1)
    centres = ((ops.arange(axis.new).to(dtype) + 0.5) * step).unsqueeze(1)
    widest = 2 * radius * ceildiv(axis.old, maximum(axis.new - axis.align_corners, 1)) + 1
    taps = ops.maximum((centres - stretch * radius + 0.5).floor(), 0) + ops.arange(widest).to(dtype)
    counts = taps < ops.minimum((centres + stretch * radius + 0.5).floor(), axis.old)
    distance = abs(taps - centres + 0.5) / stretch
    weights = (linear_filter(distance) if radius == 1 else cubic_filter(distance, -0.5)).where(counts, 0)
    return taps, weights / weights.sum(1, keepdim=True), counts


def _antialiased(radius: int, x: Tensor, axis: Axis) -> Tensor:
    if axis.new == axis.old:
        return x
    filtered = axis.blend_rows(x, *stretched_taps(radius, axis, x.dtype))
    return (
        filtered if axis.factor is None else ops.where(axis.grows_by(1), axis.take(x, ops.arange(axis.new)), filtered)
    )


def _resize(
    along: Callable[[Tensor, Axis], Tensor],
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
        x = along(x, Axis(dim, old, new, factor, align_corners))
    return x


def _pick(offset: float, x: Tensor, sizes: Sequence[Size] | None, *factors: Sequence[float] | float | None) -> Tensor:
    return _resize(partial(_nearest, offset), x, sizes, False, *factors)


def _blend(along: Callable[[Tensor, Axis], Tensor], x: Tensor, *settings: object) -> Tensor:
    if not x.dtype.is_float:
        raise UnsupportedError("PyTorch blends integers in a fixed point of its own; convert them to float first")
    return _resize(along, ops.widen(x), *settings).to(x.dtype)  # type: ignore[arg-type]


def _overloads(*names: str) -> list[str]:
    return [f"aten.{name}{overload}" for name in names for overload in ("", ".vec")]


for _rank in (1, 2, 3):
    rule(*_overloads(f"upsample_nearest{_rank}d"))(partial(_pick, 0))
    rule(*_overloads(f"_upsample_nearest_exact{_rank}d"))(partial(_pick, 0.5))
rule(*_overloads("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"))(
    partial(_blend, partial(_filtered, linear_taps))
)
rule(*_overloads("upsample_bicubic2d"))(partial(_blend, partial(_filtered, cubic_taps)))
rule(*_overloads("_upsample_bilinear2d_aa"))(partial(_blend, partial(_antialiased, 1)))
rule(*_overloads("_upsample_bicubic2d_aa"))(partial(_blend, partial(_antialiased, 2)))
