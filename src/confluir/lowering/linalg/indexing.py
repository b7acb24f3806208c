"""Reads at positions that are data. Each index is checked."""

from collections.abc import Sequence
from typing import Any

from confluir.formula import Size
from confluir.ir import shapes
from confluir.ir.tensor import Tensor, TensorType
from confluir.lowering.linalg.loops import Elements, Index, tabulate
from confluir.lowering.linalg.scalar import Scalar
from confluir.lowering.registry import linalg_rule


def along(at: Elements, x: Tensor, dim: int, position: Scalar, i: Index) -> list[Size | Scalar]:
    """The index `i` into `x`, with `position` in place of its entry for `dim`."""
    checked = at.checked(position, x.shape[dim] if x.rank else 1, wrap=False)
    return [checked if axis == x.axis(dim) else i[axis] for axis in range(x.rank)]


def leading(at: Elements, x: Tensor, indices: Sequence[Tensor], i: Index) -> list[Size | Scalar]:
    """The element of `x` that `x[indices]` has at `i`."""
    split = len(i) - (x.rank - len(indices))
    chosen = [at.checked(at.broadcast(index, i[:split]), x.shape[dim], wrap=True) for dim, index in enumerate(indices)]
    return [*chosen, *i[split:]]


def require_within(index: Tensor, x: Tensor, skipped: int | None) -> None:
    for dim, (used, size) in enumerate(zip(index.shape, x.shape, strict=False)):
        if dim != skipped:
            shapes.require(size - used, f"{used} <= {size}")


@linalg_rule("embedding")
def embedding(out: TensorType, weight: Tensor, indices: Tensor, *_: Any) -> Tensor:
    return tabulate(out, lambda at, i: at.read(weight, along(at, weight, 0, at.read(indices, i[:-1]), i[-1:] * 2)))


@linalg_rule("index_select")
def index_select(out: TensorType, x: Tensor, dim: int, index: Tensor) -> Tensor:
    flat = index.reshape([index.numel])
    return tabulate(out, lambda at, i: at.read(x, along(at, x, dim, at.read(flat, [i[dim] if i else 0]), i)))


@linalg_rule("gather")
def gather(out: TensorType, x: Tensor, dim: int, index: Tensor, *_: Any) -> Tensor:
    if index.numel != 0:
        require_within(index, x, x.axis(dim))
    return tabulate(out, lambda at, i: at.read(x, along(at, x, dim, at.read(index, i), i + (0,) * x.rank)))


@linalg_rule("index.Tensor_hacked_twin")
def index(out: TensorType, x: Tensor, indices: Sequence[Tensor]) -> Tensor:
    return tabulate(out, lambda at, i: at.read(x, leading(at, x, indices, i)))
