"""A mask to the power of `True` or `False` is a mask in eager, but fake tensors take it for int64."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch

_SPELLINGS = (
    *(torch.pow, torch.Tensor.pow, torch.Tensor.__pow__, operator.pow),
    *(torch.ops.aten.pow, torch.ops.aten.pow.Tensor_Scalar),
    "pow",  # the method, in a graph
)


def is_boolean_power(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if function not in _SPELLINGS:
        return False
    given = dict(zip(("input", "exponent"), args, strict=False), **kwargs)
    if given.keys() != {"input", "exponent"}:
        return False
    return getattr(given["input"], "dtype", None) is torch.bool and isinstance(given["exponent"], bool)


def boolean_power(input: torch.Tensor, exponent: bool) -> torch.Tensor:
    return input | (not exponent)
