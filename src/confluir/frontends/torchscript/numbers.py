"""Arithmetic on numbers that only a call knows. Sizes stay formulas, and floats of data go through rank-0 tensors,
since SymPy would simplify them as if there were no NaN and no rounding.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from confluir.errors import UnsupportedError
from confluir.formula import symbol
from confluir.frontends.torch.sizes.formulas import to_formula
from confluir.frontends.torchscript.machine import Machine
from confluir.frontends.torchscript.values import SYMBOLIC, boxed, depends_on_data, item, number_type, settled
from confluir.ir.numbers import may_overflow

_LONGEST_LIKELY_SIZE = 1 << 16  # beyond it, a call that overflows fails
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ON_FLOATS = (
    *("sqrt", "exp", "expm1", "log", "log1p", "log10", "erf", "erfc", "lgamma", "round", "pow", "fmod", "copysign"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("isnan", "isinf", "isfinite", "div"),
)


def _is_float_of_data(*operands: Any) -> bool:
    return any(map(depends_on_data, operands)) and torch.float64 in map(number_type, operands)


def product_may_wrap(a: Any, b: Any) -> bool:
    """Whether a product of integers could well outgrow 64 bits. TorchScript's then wraps, and a formula would not."""
    if number_type(a) is not torch.int64 or number_type(b) is not torch.int64:
        return False
    result = math.prod(x.node.expr if isinstance(x, torch.SymInt) else x for x in (a, b))
    try:
        size = to_formula(result, lambda variable: symbol(str(variable)))
    except KeyError:
        return False
    return abs(size) >= 1 << 63 if isinstance(size, int) else may_overflow(size, _LONGEST_LIKELY_SIZE)


def _through_tensors(function: Callable[..., Any], *operands: Any, dtype: torch.dtype | None = None) -> Any:
    dtype = dtype or (torch.float64 if torch.float64 in map(number_type, operands) else torch.int64)
    return item(function(*(boxed(operand, dtype) for operand in operands)))


def _arithmetic(function: Callable[..., Any], on_tensors: Callable[..., Any] | None = None) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        if _is_float_of_data(*operands) or (function is operator.mul and product_may_wrap(*operands)):
            return _through_tensors(on_tensors or function, *operands)
        return function(*map(to_int, operands)) if torch.bool in map(number_type, operands) else function(*operands)

    return apply


def to_bool(x: Any) -> Any:
    if not isinstance(x, SYMBOLIC):
        return bool(x)
    return x if isinstance(x, torch.SymBool) else _arithmetic(operator.ne)(x, 0)


def to_int(x: Any) -> Any:
    if isinstance(x, torch.SymBool) or _is_float_of_data(x):
        return item(boxed(x).to(torch.int64))
    return x if isinstance(x, torch.SymInt) else torch.sym_int(x)


def to_float(x: Any) -> Any:
    if isinstance(x, torch.SymBool) or (depends_on_data(x) and isinstance(x, torch.SymInt)):
        return item(boxed(x, torch.float64))
    return torch.sym_float(x)


def _rounding(function: Callable[..., Any], on_tensors: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x: to_int(_through_tensors(on_tensors, x)) if _is_float_of_data(x) else function(x)


add = _arithmetic(operator.add)
larger = _arithmetic(torch.sym_max, lambda a, b: torch.where(a > b, a, b))
smaller = _arithmetic(torch.sym_min, lambda a, b: torch.where(a < b, a, b))
_SYMBOLIC_OPS: dict[str, Callable[..., Any]] = {
    **{f"aten.{name}": _arithmetic(getattr(operator, name)) for name in (*_COMPARISONS, "add", "sub", "mul", "neg")},
    "aten.floordiv": _arithmetic(operator.floordiv, lambda a, b: (a / b).floor()),
    "aten.remainder": _arithmetic(operator.mod),
    "aten.floor": _rounding(math.floor, torch.floor),
    "aten.ceil": _rounding(math.ceil, torch.ceil),
    "aten.Bool": to_bool,
    "aten.Int": to_int,
    "aten.Float": to_float,
    "aten.fabs": lambda x: _through_tensors(torch.abs, x, dtype=torch.float64),
    "aten.__not__": torch.sym_not,
    "aten.__derive_index": lambda index, start, step: start + index * step,
    "prim.abs": _arithmetic(abs),
    "prim.max": larger,
    "prim.min": smaller,
}
_OF_SIZES = {"div": operator.truediv, "sqrt": torch.sym_sqrt}
_BITWISE = {"__and__": operator.and_, "__or__": operator.or_, "__xor__": operator.xor}
_SHIFTS = {"__lshift__": operator.lshift, "__rshift__": operator.rshift}


def evaluate(machine: Machine, name: str, base: str, operands: list[Any]) -> Any:
    """Constants are left to TorchScript's own op."""
    operands = list(map(settled, operands))
    if not any(isinstance(operand, SYMBOLIC) for operand in operands):
        return NotImplemented
    word = base.partition(".")[2]
    if word == "divmod":
        return tuple(evaluate(machine, name, f"aten.{part}", operands) for part in ("floordiv", "remainder"))
    if word in ("floordiv", "remainder") and all(number_type(x) is torch.int64 for x in operands):
        machine.check(operands[1] != 0, "a divisor other than zero")
    if base in _SYMBOLIC_OPS:
        return _SYMBOLIC_OPS[base](*operands)
    if word == "__range_length":
        start, stop, step = operands
        return torch.sym_max((stop - start + step - 1) // step if step > 0 else (start - stop - step - 1) // -step, 0)
    if word in ("__and__", "__or__") and number_type(operands[0]) is torch.bool:
        return _BITWISE[word](*operands)
    if word in _BITWISE | _SHIFTS:
        return _through_tensors((_BITWISE | _SHIFTS)[word], *operands, dtype=number_type(operands[0]))
    if name == "aten.pow.int_to_int":
        return _through_tensors(torch.pow, *operands)
    if word in _OF_SIZES and not any(map(depends_on_data, operands)):
        return _OF_SIZES[word](*operands)
    if word in _ON_FLOATS and (word != "log" or len(operands) == 1):
        return _through_tensors(getattr(torch, word), *operands, dtype=torch.float64)
    raise UnsupportedError("it needs its numbers to be constants")
