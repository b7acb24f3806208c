"""The functions that an FX graph applies to numbers, as the Python functions that they stand for."""

import math
import operator
from functools import partial, reduce
from typing import Any

import torch

from confluir.errors import UnsupportedError
from confluir.ir import ops
from confluir.ir.numbers import FLOAT_FUNCTIONS, calculate, can_calculate, to_tensor
from confluir.ir.tensor import Number

_PLAIN_FUNCTIONS: dict[Any, Any] = {
    torch.sym_max: max,
    torch.sym_min: min,
    torch.sym_not: operator.not_,
    torch.sym_float: float,
    torch.sym_int: int,
    **{getattr(torch, f"_sym_{name}"): getattr(math, name) for name in FLOAT_FUNCTIONS},
}


def evaluate(function: Any, operands: list[Any], *, wraps: bool) -> Any:
    if function is torch.sym_sum:
        return reduce(partial(calculate, operator.add), operands[0])
    if function is torch.sym_ite:
        return Number(ops.where(*map(to_tensor, operands)))
    if function is round and len(operands) > 1:
        if operands[1] is not None:  # Python rounds the exact decimal value, which scaling by a power of ten does not
            raise UnsupportedError("round to some digits is not supported; use torch.round(x, decimals=...)")
        operands = operands[:1]
    function = _PLAIN_FUNCTIONS.get(function, function)
    if not can_calculate(function):
        raise UnsupportedError("this function of sizes is not supported")
    return calculate(function, *operands, wraps=wraps)
