"""Python arithmetic in a trace: formulas where the operands are sizes, rank-0 tensors otherwise."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from confluir import dtypes
from confluir.errors import UnsupportedError
from confluir.formula import Formula, Size, is_equal, is_nonnegative, is_unequal, maximum, minimum, product
from confluir.ir import ops, shapes
from confluir.ir.tensor import Number, Tensor, as_tensor, emit, number_dtype


@dataclass(frozen=True)
class Condition:
    """A comparison of sizes, which holds when `formula` is nonnegative."""

    formula: Size


@dataclass(frozen=True, eq=False)
class _Scaled(Number):
    """The float `size * times / over`. Rounded, as in `math.floor(length * 0.5)`, it is a size again."""

    size: Size
    times: float = 1
    over: float = 1


def _of_float(name: str, x: Tensor) -> Tensor:
    return emit(name, x.to(dtypes.float64))


_FLOAT_FUNCTIONS = ("sqrt", "log2", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh")

_ON_SIZES: dict[Any, Callable[..., Size | Condition]] = {
    **{op: op for op in (operator.add, operator.sub, operator.mul, operator.neg)},
    operator.floordiv: lambda a, b: a // shapes.divisor(b),
    operator.mod: lambda a, b: a % shapes.divisor(b),
    **dict.fromkeys((math.floor, math.ceil, math.trunc, round, torch.sym_int, operator.pos), lambda a: a),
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

_ON_CONDITIONS: dict[Any, Callable[..., Size]] = {
    operator.and_: minimum,
    operator.or_: maximum,
    torch.sym_not: lambda a: -1 - a,
}

_ON_TENSORS: dict[Any, Callable[..., Tensor]] = {
    operator.truediv: lambda a, b: a.to(dtypes.float64) / b,
    torch.sym_float: lambda a: a.to(dtypes.float64),
    torch.sym_int: lambda a: a.to(dtypes.int64),
    math.trunc: lambda a: a.to(dtypes.int64),
    math.floor: lambda a: a.floor().to(dtypes.int64),
    math.ceil: lambda a: emit("ceil", a).to(dtypes.int64),
    round: lambda a: emit("round", a).to(dtypes.int64),
    math.pow: lambda a, b: a.to(dtypes.float64) ** b,
    **{getattr(torch, f"_sym_{name}"): partial(_of_float, name) for name in _FLOAT_FUNCTIONS},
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
    if function is round and len(operands) > 1:
        if operands[1] is not None:  # Python rounds the exact decimal value, which scaling by a power of ten does not
            raise UnsupportedError("round to some digits is not supported; use torch.round(x, decimals=...)")
        operands = operands[:1]
    if function in _ON_CONDITIONS and all(isinstance(operand, Condition) for operand in operands):
        return Condition(_ON_CONDITIONS[function](*(operand.formula for operand in operands)))
    if all(isinstance(operand, int | Formula) for operand in operands):
        if function is operator.pow and isinstance(operands[1], int) and operands[1] >= 0:
            return product([operands[0]] * operands[1])
        if function in _ON_SIZES:
            return _ON_SIZES[function](*operands)
    if isinstance(operands[0], _Scaled) and (size := _rounded(function, operands[0])) is not None:
        return size
    if function not in _ON_TENSORS and getattr(function, "__module__", "") != "_operator":
        return NotImplemented
    return _number(function, operands, _ON_TENSORS.get(function, function)(*map(to_tensor, operands)))


def _number(function: Any, operands: list[Any], value: Tensor) -> Number:
    """`value`, remembering how it came about if that was by scaling a size once."""
    plain = [x.size if isinstance(x, _Scaled) and x.times == x.over == 1 else x for x in operands]
    match plain:
        case [Formula() as size] if function is torch.sym_float:
            return _Scaled(value, size)
        case [Formula() as size, int() | float() as over] if function is operator.truediv and over:
            return _Scaled(value, size, over=over)
        case [Formula() as size, float(times)] | [float(times), Formula() as size] if function is operator.mul:
            return _Scaled(value, size, times)
    return Number(value)


def _rounded(function: Any, x: _Scaled) -> Size | None:
    is_positive = is_nonnegative(x.size) and x.times / x.over >= 0
    if function is math.floor or (function in (math.trunc, torch.sym_int) and is_positive):
        return shapes.scaled(x.size, x.times, x.over)
    return -shapes.scaled(x.size, -x.times, x.over) if function is math.ceil else None


def to_tensor(value: Any) -> Tensor:
    if isinstance(value, Condition):
        return as_tensor(value.formula, dtypes.int64) >= 0
    return value if isinstance(value, Tensor) else as_tensor(value, number_dtype(value))
