"""The margin losses. torch's decompositions count a NaN, and take the places after a row's labels for class 0."""

from typing import Any

import torch
from torch.nn import _reduction

_NONE, _MEAN, _SUM = range(3)


def _reduced(losses: torch.Tensor, reduction: int) -> torch.Tensor:
    return losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()


def _reduction_code(size_average: Any, reduce: Any, reduction: str) -> int:
    is_legacy = size_average is not None or reduce is not None
    return _reduction.legacy_get_enum(size_average, reduce) if is_legacy else _reduction.get_enum(reduction)


def multi_margin(
    input: Any,
    target: Any,
    p: int = 1,
    margin: float = 1.0,
    weight: Any = None,
    size_average: Any = None,
    reduce: Any = None,
    reduction: str = "mean",
) -> torch.Tensor:
    torch._check(p in (1, 2), lambda: "only p == 1 and p == 2 are supported")
    scores, labels = torch.atleast_2d(input), target.reshape(-1, 1)
    torch._check(input.ndim <= 2 and target.ndim <= 1, lambda: f"a target of {target.shape} for {input.shape}")
    torch._check(labels.shape[0] == scores.shape[0], lambda: f"a target of {target.shape} for {input.shape}")
    gaps = margin - scores.gather(1, labels) + scores
    counts = (gaps > 0) & (torch.arange(scores.shape[1]) != labels)
    terms = gaps**p if weight is None else gaps**p * weight[labels]
    losses = terms.where(counts, 0).mean(1)
    return _reduced(losses.reshape(target.shape), _reduction_code(size_average, reduce, reduction))


def loss_and_labels(x: torch.Tensor, target: torch.Tensor, reduction: int) -> tuple[torch.Tensor, torch.Tensor]:
    torch._check(x.ndim <= 2 and x.shape == target.shape, lambda: f"a target of {target.shape} for {x.shape}")
    scores, labels = torch.atleast_2d(x, target)
    torch._assert_async(((labels >= -1) & (labels < scores.shape[1])).all(), "a target must be a class, or -1")
    is_listed = (labels < 0).cumsum(1) == 0
    labels = labels.where(is_listed, 0)
    is_label = torch.zeros_like(labels).scatter_add(1, labels, is_listed.long()) > 0
    margins = 1 - scores.gather(1, labels).unsqueeze(2) + scores.unsqueeze(1)
    counts = (margins > 0) & is_listed.unsqueeze(2) & ~is_label.unsqueeze(1)  # as in eager, a NaN does not
    losses = margins.where(counts, 0).sum((1, 2)) / scores.shape[1]
    return _reduced(losses.reshape(x.shape[:-1]), reduction), is_label.to(x.dtype).reshape(target.shape)


def loss(input: torch.Tensor, target: torch.Tensor, reduction: int = _MEAN) -> torch.Tensor:
    return loss_and_labels(input, target, reduction)[0]


def _functional(input: Any, target: Any, size_average: Any = None, reduce: Any = None, reduction: str = "mean") -> Any:
    return loss(input, target, _reduction_code(size_average, reduce, reduction))


SPELLINGS = {
    torch.nn.functional.multi_margin_loss: multi_margin,
    torch.nn.functional.multilabel_margin_loss: _functional,
    torch._C._nn.multilabel_margin_loss: loss,
    torch.ops.aten.multilabel_margin_loss: loss,
    torch.ops.aten.multilabel_margin_loss.default: loss,
}
