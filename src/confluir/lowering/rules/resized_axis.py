"""What PyTorch's and ONNX's resizing have in common. They differ in where they place each output in the input."""

from collections.abc import Iterable
from dataclasses import dataclass

from confluir import dtypes
from confluir.formula import Size
from confluir.ir import ops, shapes
from confluir.ir.tensor import Tensor, emit

CUBIC_SHARPNESS = -0.75


@dataclass(frozen=True)
class ResizedAxis:
    dim: int
    old: Size
    new: Size

    def inside(self, positions: Tensor) -> Tensor:
        return ops.clamp(positions.to(dtypes.int64), 0, self.old - 1)

    def take(self, x: Tensor, positions: Tensor) -> Tensor:
        taken = emit("index_select", x, self.dim, self.inside(positions).reshape([positions.numel]))
        return taken.reshape([*x.shape[: self.dim], *positions.shape, *x.shape[self.dim + 1 :]])

    def aligned(self, values: Tensor, x: Tensor) -> Tensor:
        """`values`, ready to broadcast against what is taken from `x`."""
        return values.reshape(values.shape + (1,) * (x.rank - 1 - self.dim))

    def repeat(self, x: Tensor, times: int) -> Tensor:
        copies = x.unsqueeze(self.dim + 1)
        copies = copies.expand(shapes.replaced(copies.shape, self.dim + 1, times))
        return copies.reshape(shapes.replaced(x.shape, self.dim, self.new))

    def blend(self, x: Tensor, taps: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
        """Each tap has a position and a weight for each output."""
        first, *rest = (self._weighed(x, positions, weights) for positions, weights in taps)
        return sum(rest, first)

    def blend_rows(self, x: Tensor, positions: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        """Each output has a row of taps. One that does not count is left out, since an infinity times 0 is NaN."""
        return self._weighed(x, positions, weights).where(self.aligned(counts, x), 0).sum(self.dim + 1)

    def _weighed(self, x: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
        return self.take(x, positions) * self.aligned(weights, x)


def linear_filter(distance: Tensor) -> Tensor:
    return ops.maximum(1 - distance, 0)


def cubic_filter(distance: Tensor, sharpness: float = CUBIC_SHARPNESS) -> Tensor:
    """Keys's kernel, for a distance that is not negative."""
    near = ((sharpness + 2) * distance - (sharpness + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * sharpness
    return ops.where(distance < 1, near, ops.where(distance >= 2, 0, far))
