"""What the losses share. `size_average` and `reduce` are PyTorch's older way to say `reduction`."""

from typing import Any

from confluir.pi.core.errors import require_one_of
from confluir.pi.core.tensor import Tensor


def reduced(losses: Tensor, reduction: str, size_average: Any = None, reduce: Any = None, shares: Any = None) -> Tensor:
    """The mean is weighted by `shares`."""
    if size_average is not None or reduce is not None:
        reduction = "none" if reduce is False else "sum" if size_average is False else "mean"
    require_one_of("reduction", reduction, ["none", "mean", "sum"])
    if reduction == "mean":
        return losses.mean() if shares is None else losses.sum() / shares.sum()
    return losses.sum() if reduction == "sum" else losses


def weighted(losses: Tensor, weight: Tensor | None) -> Tensor:
    return losses if weight is None else losses * weight
