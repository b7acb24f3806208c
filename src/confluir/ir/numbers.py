"""Python's arithmetic on the builder's numbers: constants fold, sizes stay formulas, the rest are rank-0 tensors.

FX graphs, the torch dialect's ops on numbers, and pi's numbers all come here, each by naming a Python function.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from confluir import dtypes
from confluir.dtypes import DType
from confluir.formula import (
    Formula,
    Size,
    Symbol,
    interval,
    is_equal,
    is_nonnegative,
    is_unequal,
    maximum,
    minimum,
    product,
    substitute,
    symbols,
)
from confluir.ir import ops, shapes
from confluir.ir.tensor import Number, Tensor, as_tensor, emit, number_dtype

_LARGEST_INTEGER = (1 << 63) - 1
_TOO_LARGE = "an integer that the program computes to fit 64 bits"


class Condition(Number):
    """A comparison of sizes, which holds where `formula` is nonnegative."""

    def __init__(self, formula: Size) -> None:
        self.formula = formula

    @property
    def dtype(self) -> DType:
        return dtypes.bool_

    @property
    def tensor(self) -> Tensor:
        return as_tensor(self.formula, dtypes.int64) >= 0


class Scaled(Number):
    """The float `size * times / over`. Rounded, as in `math.floor(length * 0.5)`, it is a size again."""

    def __init__(self, tensor: Tensor, size: Size, times: float = 1, over: float = 1) -> None:
        super().__init__(tensor)
        self.size, self.times, self.over = size, times, over


# Each comparison of sizes, as a formula that is nonnegative where it holds.
MARGINS: dict[Any, Callable[[Size, Size], Size]] = {
    operator.eq: is_equal,
    operator.ne: is_unequal,
    operator.ge: lambda a, b: a - b,
    operator.gt: lambda a, b: a - b - 1,
    operator.le: lambda a, b: b - a,
    operator.lt: lambda a, b: b - a - 1,
}

_ON_SIZES: dict[Any, Callable[..., Size]] = {
    **{function: function for function in (operator.add, operator.sub, operator.mul, operator.neg)},
    **dict.fromkeys((math.floor, math.ceil, math.trunc, round, int, operator.pos), lambda a: a),
    operator.floordiv: lambda a, b: a // shapes.divisor(b),
    operator.mod: lambda a, b: a % shapes.divisor(b),
    operator.abs: lambda a: maximum(a, -a),
    max: maximum,
    min: minimum,
}

_ON_CONDITIONS: dict[Any, Callable[..., Size]] = {
    operator.and_: minimum,
    operator.or_: maximum,
    operator.not_: lambda a: -1 - a,
}

_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.neg, operator.floordiv, operator.mod, operator.pow)
_GROWING = (operator.mul, operator.pow, operator.lshift)
FLOAT_FUNCTIONS = ("sqrt", "log2", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh")


def _of_float(name: str, x: Tensor) -> Tensor:
    return emit(name, x.to(dtypes.float64))


def _to_integer(rounding: str, x: Tensor) -> Tensor:
    return (emit(rounding, x) if x.dtype.is_float else x).to(dtypes.int64)


# The functions of `operator` that are not here mean the same for tensors.
_ON_TENSORS: dict[Any, Callable[..., Tensor]] = {
    **{getattr(math, name): partial(_of_float, name) for name in FLOAT_FUNCTIONS},
    **{function: partial(_to_integer, function.__name__) for function in (math.floor, math.ceil, round)},
    **dict.fromkeys((int, math.trunc), lambda a: a.to(dtypes.int64)),
    float: lambda a: a.to(dtypes.float64),
    bool: lambda a: a.to(dtypes.bool_),
    operator.truediv: lambda a, b: a.to(dtypes.float64) / b,
    operator.not_: lambda a: ~a.to(dtypes.bool_),
    operator.pos: lambda a: a,
    math.pow: lambda a, b: a.to(dtypes.float64) ** b,
    max: ops.maximum,
    min: ops.minimum,
}


def to_tensor(value: Any) -> Tensor:
    """A number in the type that Python holds it in; a tensor as it is."""
    return value if isinstance(value, Tensor) else as_tensor(value, number_dtype(value))


def can_calculate(function: Any) -> bool:
    return function in _ON_TENSORS or getattr(function, "__module__", "") == "_operator"


def calculate(function: Any, *operands: Any, wraps: bool = False) -> Any:
    """A Python integer has no bound, so a call fails where one outgrows 64 bits; unless data is allowed to wrap."""
    if all(isinstance(operand, int | float) for operand in operands):
        return function(*operands)
    if function in _ON_CONDITIONS and all(isinstance(operand, Condition) for operand in operands):
        return _condition(_ON_CONDITIONS[function](*(operand.formula for operand in operands)))
    are_sizes = all(isinstance(operand, int | Formula) for operand in operands)
    if are_sizes and (result := _on_sizes(function, *operands)) is not None:
        return result
    if isinstance(operands[0], Scaled) and (size := _rounded(function, operands[0])) is not None:
        return size

    tensors = list(map(to_tensor, operands))
    if function in _ARITHMETIC:
        tensors = [x.to(dtypes.int64) if x.dtype is dtypes.bool_ else x for x in tensors]
    value = _ON_TENSORS.get(function, function)(*tensors)
    if function in _GROWING and value.dtype is dtypes.int64 and not wraps:
        a, b = (x.to(dtypes.float64) for x in tensors)
        estimate = a * 2.0**b if function is operator.lshift else function(a, b)
        ops.require_all(~(abs(estimate) > float(_LARGEST_INTEGER)), f"expected {_TOO_LARGE}")
    return _remembering_scale(function, operands, value)


def may_overflow(size: Size, longest: int = 1 << 31) -> bool:
    """Whether `size` could outgrow 64 bits, were one of its sizes that long and the others ordinary."""

    def reach(long: Symbol) -> float:
        def limited(each: Symbol) -> Size:
            limit = max(longest if each is long else 128, each.low + 1)
            high = each.high if isinstance(each.high, int) and each.high < limit else limit
            return Symbol(each.name, max(each.low, min(-limit, high)), high).formula

        return max(map(abs, interval(substitute(size, {each: limited(each) for each in symbols(size)}))))

    return any(reach(long) > _LARGEST_INTEGER for long in symbols(size))


def _on_sizes(function: Any, *operands: Size) -> Size | Condition | None:
    if function in MARGINS:
        return _condition(MARGINS[function](*operands))
    if function is bool:
        return _condition(is_unequal(operands[0], 0))
    if function is operator.pow and isinstance(operands[1], int) and operands[1] >= 0:
        result = product([operands[0]] * operands[1])
    elif function in _ON_SIZES:
        result = _ON_SIZES[function](*operands)
    else:
        return None
    if function in _GROWING and may_overflow(result):
        shapes.require(_LARGEST_INTEGER - maximum(result, -result), _TOO_LARGE)
    return result


def _condition(margin: Size) -> Condition | bool:
    return is_nonnegative(margin) if is_nonnegative(margin) or is_nonnegative(-1 - margin) else Condition(margin)


def _remembering_scale(function: Any, operands: tuple[Any, ...], value: Tensor) -> Number:
    """`value`, which remembers how it came about if that was by scaling a size once."""
    match [x.size if isinstance(x, Scaled) and x.times == x.over == 1 else x for x in operands]:
        case [Formula() as size] if function is float:
            return Scaled(value, size)
        case [Formula() as size, int() | float() as over] if function is operator.truediv and over:
            return Scaled(value, size, over=over)
        case [Formula() as size, float(times)] | [float(times), Formula() as size] if function is operator.mul:
            return Scaled(value, size, times)
    return Number(value)


def _rounded(function: Any, x: Scaled) -> Size | None:
    is_positive = is_nonnegative(x.size) and x.times / x.over >= 0
    if function is math.floor or (function in (math.trunc, int) and is_positive):
        return shapes.scaled(x.size, x.times, x.over)
    return -shapes.scaled(x.size, -x.times, x.over) if function is math.ceil else None
