"""The gradients of ops that pick elements: embeddings, the negative log likelihood, and padding by replication."""

from collections.abc import Sequence

from confluir.formula import Size
from confluir.ir import ops, shapes
from confluir.ir.ops import widen
from confluir.ir.tensor import Tensor, emit
from confluir.lowering.registry import rule

_MEAN = 1


def _added_at(size: Size, positions: Tensor, rows: Tensor) -> Tensor:
    zeros = ops.full([size, *rows.shape[positions.rank :]], 0, rows.dtype)
    return emit("index_put", zeros, [positions], rows, True)


@rule("aten.embedding_dense_backward")
def embedding_backward(grad: Tensor, indices: Tensor, size: Size, padding_index: Size, by_frequency: bool) -> Tensor:
    rows = widen(grad)
    if by_frequency:
        counts = _added_at(size, indices, ops.full(indices.shape, 1, rows.dtype))
        rows = rows / emit("index.Tensor", counts, [indices]).unsqueeze(-1)
    if padding_index != -1:
        rows = rows.where((indices != padding_index).unsqueeze(-1), 0)
    return _added_at(size, indices, rows).to(grad.dtype)


@rule("aten.nll_loss_backward", "aten.nll_loss2d_backward")
def nll_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: Size, total_weight: Tensor
) -> Tensor:
    """A comparison, not a scatter, so that it fuses with the gradient of the softmax before it."""
    classes = min(1, x.rank - 1)
    per_target = shapes.replaced(x.shape, classes, 1)
    target = target.narrow(0, 0, 1) if x.rank == 1 and target.rank else target  # torch ignores any others
    target, slope = target.to("int64").reshape(per_target), -widen(grad.reshape([] if grad.numel == 1 else per_target))
    if reduction == _MEAN:
        slope = slope / widen(total_weight)
    if weight is not None:
        slope = slope * widen(weight).reshape([weight.numel] + [1] * (x.rank - 1 - classes))
    return slope.where((ops.positions(x, classes) == target) & (target != ignored), 0).to(x.dtype)


@rule("aten.replication_pad1d_backward", "aten.replication_pad2d_backward", "aten.replication_pad3d_backward")
def replication_pad_backward(grad: Tensor, x: Tensor, amounts: Sequence[Size]) -> Tensor:
    total = widen(grad)
    for dim, before in zip(range(x.rank - 1, -1, -1), amounts[::2], strict=False):
        sources = ops.clamp(ops.arange(total.shape[dim]) - before, 0, x.shape[dim] - 1)
        total = _added_at(x.shape[dim], sources, total.transpose(0, dim)).transpose(0, dim)
    return total.to(x.dtype)
