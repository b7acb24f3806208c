"""The gradients of the distances between rows."""

from confluir.ir import ops
from confluir.ir.tensor import Tensor, emit
from confluir.lowering.registry import rule


def _pulls(grad: Tensor, a: Tensor, b: Tensor, order: float, distances: Tensor) -> Tensor:
    """On each row of `a`, from all those of `b`. Where the norm has a corner, PyTorch takes its slope to be 0."""
    differences = ops.widen(a).unsqueeze(-2) - ops.widen(b).unsqueeze(-3)
    distances, slopes = ops.widen(distances).unsqueeze(-1), emit("sign", differences)
    if differences.numel == 0:
        return ops.full(a.shape, 0, a.dtype)  # PyTorch does not broadcast the batches then
    if order == 0:
        return ops.full([*differences.shape[:-2], a.shape[-1]], 0, a.dtype)
    if order == float("inf"):
        slopes = slopes.where(abs(differences) == distances, 0)
    elif order == 2:
        slopes = (differences / distances).where(distances != 0, 0)
    elif order != 1:
        slopes = (slopes * (abs(differences) / distances) ** (order - 1)).where(
            (differences != 0) & (distances != 0), 0
        )
    return (slopes * ops.widen(grad).unsqueeze(-1)).sum(-2).to(a.dtype)


rule("aten._cdist_backward")(_pulls)


@rule("aten._pdist_backward")
def pair_distances_backward(grad: Tensor, x: Tensor, order: float, distances: Tensor) -> Tensor:
    count = x.shape[0]
    rows, columns = ops.arange(count).unsqueeze(1), ops.arange(count)
    first, second = ops.minimum(rows, columns), ops.maximum(rows, columns)
    # The place of each pair in the upper triangle, counted from 1, with 0 for a row and itself.
    pairs = (first * (-first + (2 * count - 3)) // 2 + second).where(rows != columns, 0)
    grad, distances = (emit("index.Tensor", ops.pad(flat, [1], [0]), [pairs]) for flat in (grad, distances))
    return _pulls(grad, x, x, order, distances)
