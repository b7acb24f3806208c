"""Python arithmetic in a trace: formulas where the operands are sizes, rank-0 tensors otherwise."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from confluir import dtypes
from confluir.formula import Formula, Size, is_equal, is_unequal, maximum, minimum, product
from confluir.ir import ops, shapes
from confluir.ir.tensor import Number, Tensor, as_tensor, emit, number_dtype


@dataclass(frozen=True)
class Condition:
    """A comparison of sizes, which holds when `formula` is nonnegative."""

    formula: Size


_ON_SIZES: dict[Any, Callable[..., Size | Condition]] = {
    **{op: op for op in (operator.add, operator.sub, operator.mul, operator.neg, operator.floordiv, operator.mod)},
    **dict.fromkeys((math.floor, math.ceil, math.trunc, torch.sym_int, operator.pos), lambda a: a),
    torch.sym_max: maximum,
    torch.sym_min: minimum,
    operator.abs: lambda a: maximum(a, -a),
    operator.eq: lambda a, b: Condition(is_equal(a, b)),
    operator.ne: lambda a, b: Condition(is_unequal(a, b)),
    operator.ge: lambda a, b: Condition(a - b),
    operator.gt: lambda a, b: Condition(a - b - 1),
    operator.le: lambda a, b: Condition(b - a),
    operator.lt: lambda a, b: Condition(b - a - 1),
}

_ON_TENSORS: dict[Any, Callable[..., Tensor]] = {
    operator.truediv: lambda a, b: a.to(dtypes.float64) / b,
    torch.sym_float: lambda a: a.to(dtypes.float64),
    torch.sym_int: lambda a: a.to(dtypes.int64),
    math.trunc: lambda a: a.to(dtypes.int64),
    math.floor: lambda a: a.floor().to(dtypes.int64),
    math.ceil: lambda a: emit("ceil", a).to(dtypes.int64),
    torch._sym_sqrt: lambda a: a.to(dtypes.float64).sqrt(),
    torch.sym_max: ops.maximum,
    torch.sym_min: ops.minimum,
    torch.sym_not: operator.invert,
    torch.sym_ite: ops.where,
}


def evaluate(function: Any, operands: list[Any]) -> Any:
    """The result, or NotImplemented."""
    if function is torch.sym_sum:
        total, *rest = operands[0]
        for operand in rest:
            total = evaluate(operator.add, [total, operand])
        return total
    if all(isinstance(operand, int | Formula) for operand in operands):
        if function in (operator.floordiv, operator.mod) and isinstance(operands[1], Formula):
            shapes.require(operands[1] - 1, f"the divisor {operands[1]} to be positive")
        if function is operator.pow and isinstance(operands[1], int) and operands[1] >= 0:
            return product([operands[0]] * operands[1])
        if function in _ON_SIZES:
            return _ON_SIZES[function](*operands)
    if function in _ON_TENSORS or getattr(function, "__module__", "") == "_operator":
        return Number(_ON_TENSORS.get(function, function)(*map(to_tensor, operands)))
    return NotImplemented


def to_tensor(value: Any) -> Tensor:
    if isinstance(value, Condition):
        return as_tensor(value.formula, dtypes.int64) >= 0
    return value if isinstance(value, Tensor) else as_tensor(value, number_dtype(value))
