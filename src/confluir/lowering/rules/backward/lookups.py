"""The gradients of ops that pick elements: embeddings, masks, the negative log likelihood, padding by replication."""

from collections.abc import Sequence

from confluir.errors import UnsupportedError
from confluir.formula import Size, product
from confluir.ir import ops, shapes
from confluir.ir.ops import widen
from confluir.ir.tensor import Tensor, emit
from confluir.lowering.registry import rule
from confluir.lowering.rules.embedding import MAX, MEAN, bags_of

_MEAN_REDUCTION = 1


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


@rule("aten._embedding_bag_backward")
def embedding_bag_backward(
    grad: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _: Tensor,
    bag_sizes: Tensor,
    winners: Tensor,
    size: Size,
    by_frequency: bool,
    mode: int,
    is_sparse: bool,
    weights: Tensor | None,
    padding_index: int,
) -> Tensor:
    if is_sparse or by_frequency:
        raise UnsupportedError("not with sparse or scale_grad_by_freq")
    if mode == MAX:
        shares = widen(grad).where(bag_sizes.narrow(0, 0, grad.shape[0]).unsqueeze(1) > 0, 0)
        zeros = ops.full([size, grad.shape[1]], 0, shares.dtype)
        return emit("scatter_add", zeros, 0, winners.to("int64"), shares).to(grad.dtype)
    shares = widen(grad)
    if mode == MEAN:
        shares = shares / ops.maximum(bag_sizes.narrow(0, 0, grad.shape[0]), 1).unsqueeze(1)
    rows = _of_bags(shares, indices, offsets, padding_index)
    return _added_at(size, indices, rows if weights is None else rows * widen(weights).unsqueeze(1)).to(grad.dtype)


@rule("aten._embedding_bag_per_sample_weights_backward")
def bag_weights_backward(
    grad: Tensor, table: Tensor, indices: Tensor, offsets: Tensor, _: Tensor, __: int, padding_index: int
) -> Tensor:
    rows = _of_bags(widen(grad), indices, offsets, padding_index)
    return (rows * widen(emit("embedding", table, indices))).sum(1).to(grad.dtype)


def _of_bags(rows: Tensor, indices: Tensor, offsets: Tensor, padding_index: int) -> Tensor:
    """For each index, the row of its bag, or zeros if it has none."""
    return emit("embedding", ops.pad(rows, [0, 0], [1, 0]), bags_of(indices, offsets, rows.shape[0], padding_index))


@rule("aten.masked_scatter_backward")
def masked_scatter_backward(grad: Tensor, mask: Tensor, shape: Sequence[Size]) -> Tensor:
    """What the mask leaves out goes to a spare element."""
    chosen, count = mask.expand(grad.shape).reshape([grad.numel]), product(shape)
    places = (emit("cumsum", chosen.to("int64"), 0) - 1).where(chosen, count)
    return _added_at(count + 1, places, grad.reshape([grad.numel])).narrow(0, 0, count).reshape(shape)


@rule("aten.nll_loss_backward", "aten.nll_loss2d_backward")
def nll_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: Size, total_weight: Tensor
) -> Tensor:
    """A comparison, not a scatter, so that it fuses with the gradient of the softmax before it."""
    classes = min(1, x.rank - 1)
    per_target = shapes.replaced(x.shape, classes, 1)
    target = target.narrow(0, 0, 1) if x.rank == 1 and target.rank else target  # torch ignores any others
    target, slope = target.to("int64").reshape(per_target), -widen(grad.reshape([] if grad.numel == 1 else per_target))
    if reduction == _MEAN_REDUCTION:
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
