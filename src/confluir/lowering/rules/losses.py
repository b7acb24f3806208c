"""Losses whose decompositions in torch leave out the checks that eager makes."""

from confluir.ir import ops
from confluir.ir.tensor import Tensor
from confluir.lowering.registry import rule
from confluir.lowering.rules.reductions import mean

NONE, MEAN, SUM = range(3)
_LOWEST_LOG = -100


@rule("aten.binary_cross_entropy")
def binary_cross_entropy(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int) -> Tensor:
    chance, truth = ops.widen(x), ops.widen(target)
    for name, values in (("input", chance), ("target", truth)):
        ops.require_all((values >= 0) & (values <= 1), f"all elements of {name} must lie between 0 and 1")
    losses = (truth - 1) * ops.maximum((-chance).log1p(), _LOWEST_LOG) - truth * ops.maximum(chance.log(), _LOWEST_LOG)
    losses = losses if weight is None else losses * weight
    return (losses if reduction == NONE else mean(losses, None, False) if reduction == MEAN else losses.sum()).to(
        x.dtype
    )
