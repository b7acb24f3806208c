"""Sums, products and extremes over dimensions."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from confluir.ir.tensor import Tensor, TensorType
from confluir.lowering.linalg.loops import Elements, Index, reduce
from confluir.lowering.linalg.scalar import Scalar
from confluir.lowering.registry import linalg_rule


def _over_dimensions(kind: str, out: TensorType, x: Tensor, dims: int | Sequence[int] | None, *_: Any) -> Tensor:
    axes = x.axes(dims)
    kept = [dim for dim in range(x.rank) if dim not in axes]

    def element(at: Elements, i: Index, r: Index) -> Scalar:
        positions = dict(zip(kept + axes, i + r, strict=True))
        return at.read(x, [positions[dim] for dim in range(x.rank)]).to(out.dtype)

    squeezed = TensorType(tuple(x.shape[dim] for dim in kept), out.dtype)
    return reduce(squeezed, kind, [x.shape[dim] for dim in axes], element).reshape(out.shape)


for _name in ("sum.dim_IntList", "prod.dim_int", "amax", "amin"):
    linalg_rule(_name)(partial(_over_dimensions, _name.partition(".")[0]))
linalg_rule("confluir.peak")(partial(_over_dimensions, "amax"))
