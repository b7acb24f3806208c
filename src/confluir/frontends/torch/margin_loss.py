"""`multilabel_margin_loss`. torch's decomposition takes each place after the end of a row's labels for class 0."""

from typing import Any

import torch
from torch.nn import _reduction

_NONE, _MEAN, _SUM = range(3)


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
    loss = losses.reshape(x.shape[:-1]) if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()
    return loss, is_label.to(x.dtype).reshape(target.shape)


def loss(input: torch.Tensor, target: torch.Tensor, reduction: int = _MEAN) -> torch.Tensor:
    return loss_and_labels(input, target, reduction)[0]


def _functional(input: Any, target: Any, size_average: Any = None, reduce: Any = None, reduction: str = "mean") -> Any:
    if size_average is None and reduce is None:
        return loss(input, target, _reduction.get_enum(reduction))
    return loss(input, target, _reduction.legacy_get_enum(size_average, reduce))


SPELLINGS = {
    torch.nn.functional.multilabel_margin_loss: _functional,
    torch._C._nn.multilabel_margin_loss: loss,
    torch.ops.aten.multilabel_margin_loss: loss,
    torch.ops.aten.multilabel_margin_loss.default: loss,
}
