"""Losses for regression and for likelihoods."""

import math
from typing import Any

from confluir.lowering.rules.losses import NONE
from confluir.pi.core.arguments import require_shape, require_tensor
from confluir.pi.core.errors import require
from confluir.pi.core.ops import aten
from confluir.pi.core.tensor import Tensor
from confluir.pi.nn.functional.activation import logsigmoid
from confluir.pi.nn.functional.reduction import reduced, weighted


def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: Any = None,
    reduce: Any = None,
    reduction: str = "mean",
    weight: Any = None,
) -> Tensor:
    return reduced(weighted((input - target).abs(), weight), reduction, size_average, reduce, weight)


def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: Any = None,
    reduce: Any = None,
    reduction: str = "mean",
    weight: Any = None,
) -> Tensor:
    return reduced(weighted((input - target) ** 2, weight), reduction, size_average, reduce, weight)


def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0, weight: Any = None
) -> Tensor:
    require(delta > 0, f"delta must be positive, got {delta}")
    gap = (input - target).abs()
    return reduced(weighted(aten.where(gap < delta, gap * gap / 2, (gap - delta / 2) * delta), weight), reduction)


def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: Any = None,
    reduce: Any = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    losses = huber_loss(input, target, "none", beta) / beta if beta else (input - target).abs()
    return reduced(losses, reduction, size_average, reduce)


def _by_class(scores: Tensor, weight: Tensor | None) -> Tensor:
    """Weighted, with the classes last."""
    classes_last = require_tensor(scores).movedim(min(scores.ndim - 1, 1), -1)
    if weight is not None:
        require_shape(weight, classes_last.shape[-1:], "weight")
    return weighted(classes_last, weight)


def _likelihoods(logs: Tensor, target: Tensor, weight: Any, ignore_index: int, smoothing: float = 0) -> list[Tensor]:
    """The loss of each sample, and its share in the mean."""
    scores = _by_class(logs, weight)
    require_shape(target, scores.shape[:-1], "target")
    counts = target != ignore_index
    classes = target.where(counts, 0)
    losses = -scores.gather(-1, classes.unsqueeze(-1)).squeeze(-1)
    if smoothing:
        losses = losses * (1 - smoothing) - scores.mean(-1) * smoothing
    return [losses.where(counts, 0), counts.to(logs.dtype) if weight is None else weight.take(classes).where(counts, 0)]


def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
) -> Tensor:
    losses, shares = _likelihoods(input, target, weight, ignore_index)
    return reduced(losses, reduction, size_average, reduce, shares)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    require(0 <= label_smoothing <= 1, f"label_smoothing must lie between 0 and 1, got {label_smoothing}")
    dim = min(require_tensor(input).ndim - 1, 1)
    logs = input.log_softmax(dim)
    if require_tensor(target, "target").dtype.is_float:
        require_shape(target, input.shape, "a target of probabilities")
        smoothed = target * (1 - label_smoothing) + label_smoothing / input.shape[dim]
        return reduced(-_by_class(logs * smoothed, weight).sum(-1), reduction, size_average, reduce)
    losses, shares = _likelihoods(logs, target, weight, ignore_index, label_smoothing)
    return reduced(losses, reduction, size_average, reduce, shares)


def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Any = None,
    size_average: Any = None,
    reduce: Any = None,
    reduction: str = "mean",
) -> Tensor:
    require_shape(target, input.shape, "target")
    return reduced(aten.binary_cross_entropy(input, target, weight, NONE), reduction, size_average, reduce)


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: Any = None,
    reduce: Any = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    require_shape(target, input.shape, "target")
    logs = weighted(logsigmoid(input), None if pos_weight is None else (pos_weight - 1) * target + 1)
    return reduced(weighted((1 - target) * input - logs, weight), reduction, size_average, reduce)


def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: Any = None,
    reduce: Any = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    losses = target.exp() * (target - input) if log_target else target.xlogy(target) - target * input
    if reduction == "batchmean":
        return losses.sum() / (input.shape[0] if input.ndim else 1)
    return reduced(losses, reduction, size_average, reduce)


def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    size_average: Any = None,
    eps: float = 1e-8,
    reduce: Any = None,
    reduction: str = "mean",
) -> Tensor:
    losses = input.exp() - target * input if log_input else input - target * (input + eps).log()
    if full:
        losses = losses + (target * target.log() - target + (2 * math.pi * target).log() / 2).where(target > 1, 0)
    return reduced(losses, reduction, size_average, reduce)


def gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Any, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Tensor:
    var = var if isinstance(var, Tensor) else aten.full_like(input, var)
    aten._assert_async.msg(~(var < 0).any(), "gaussian_nll_loss: var has a negative entry")
    var = (var.unsqueeze(-1) if var.ndim < input.ndim else var).clamp_min(eps)
    return reduced((var.log() + (input - target) ** 2 / var + math.log(2 * math.pi) * full) / 2, reduction)
