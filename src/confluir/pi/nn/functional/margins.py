"""Losses that reward a margin."""

from typing import Any

from confluir.pi.core.arguments import require_rank
from confluir.pi.core.errors import require, require_one_of
from confluir.pi.core.ops import aten
from confluir.pi.core.tensor import Tensor
from confluir.pi.functions.statistics import pairwise_distance
from confluir.pi.nn.functional.activation import logsigmoid
from confluir.pi.nn.functional.reduction import reduced, weighted


def soft_margin_loss(
    input: Tensor, target: Tensor, size_average: Any = None, reduce: Any = None, reduction: str = "mean"
) -> Tensor:
    return reduced((-input * target).exp().log1p(), reduction, size_average, reduce)


def multilabel_soft_margin_loss(
    input: Tensor,
    target: Tensor,
    weight: Any = None,
    size_average: Any = None,
    reduce: Any = None,
    reduction: str = "mean",
) -> Tensor:
    losses = -(target * logsigmoid(input) + (1 - target) * logsigmoid(-input))
    return reduced(weighted(losses, weight).mean(-1), reduction, size_average, reduce)


def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    size_average: Any = None,
    reduce: Any = None,
    reduction: str = "mean",
) -> Tensor:
    require_one_of("p", p, [1, 2])
    require_rank(input, [1, 2], "multi_margin_loss")
    classes = target.reshape([*input.shape[:-1], 1])
    gaps = margin - input.gather(-1, classes) + input
    terms = gaps.where(gaps > 0, 0) ** p  # as in PyTorch, a NaN does not count
    terms = weighted(terms, None if weight is None else weight[classes])
    losses = terms.where(aten.arange(input.shape[-1]) != classes, 0).mean(-1)
    return reduced(losses.reshape(target.shape), reduction, size_average, reduce)


def hinge_embedding_loss(
    input: Tensor,
    target: Tensor,
    margin: float = 1.0,
    size_average: Any = None,
    reduce: Any = None,
    reduction: str = "mean",
) -> Tensor:
    losses = (margin - input).relu().where(target != 1, 0) + input.where(target != -1, 0)
    return reduced(losses, reduction, size_average, reduce)


def margin_ranking_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: Any = None,
    reduce: Any = None,
    reduction: str = "mean",
) -> Tensor:
    require(input1.ndim == input2.ndim == target.ndim, "margin_ranking_loss: expected tensors of one rank")
    return reduced((margin - target * (input1 - input2)).relu(), reduction, size_average, reduce)


def cosine_embedding_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: Any = None,
    reduce: Any = None,
    reduction: str = "mean",
) -> Tensor:
    require(input1.ndim == input2.ndim == target.ndim + 1, "cosine_embedding_loss: expected a target for each vector")
    first, second = ((x * x).sum(-1) + 1e-12 for x in (input1, input2))
    cosine = (input1 * input2).sum(-1) / (first * second).sqrt()
    losses = (1 - cosine).where(target == 1, 0) + (cosine - margin).relu().where(target == -1, 0)
    return reduced(losses, reduction, size_average, reduce)


def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: Any = None,
    reduce: Any = None,
    reduction: str = "mean",
) -> Tensor:
    require(margin > 0, f"the margin must be positive, got {margin}")
    far = pairwise_distance(anchor, negative, p, eps)
    far = far.minimum(pairwise_distance(positive, negative, p, eps)) if swap else far
    return reduced((margin + pairwise_distance(anchor, positive, p, eps) - far).relu(), reduction, size_average, reduce)
