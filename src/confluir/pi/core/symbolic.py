"""Python numbers that are not known while a function is recorded: dynamic sizes, and what `item` returns."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from confluir import dtypes, formula
from confluir.formula import Formula, symbols
from confluir.frontends.plain_numbers import is_asked_by_user
from confluir.ir import locations
from confluir.ir.numbers import MARGINS, Condition, Scaled, calculate
from confluir.ir.tensor import Number
from confluir.pi.core.errors import OperandError, Refused, no_value, user_frames, user_line
from confluir.pi.core.recording import Recording, current, require_open
from confluir.pi.core.storage import Lifetime

_SIGNS = {
    operator.eq: "==",
    operator.ne: "!=",
    operator.lt: "<",
    operator.le: "<=",
    operator.gt: ">",
    operator.ge: ">=",
}
_OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}


def _recording() -> Recording:
    if (recording := current.get()) is None:
        raise Refused("a dynamic size has no value once its capture has ended")
    return recording


def demand(condition: formula.Size, message: str) -> None:
    """Check on each call that `condition` is nonnegative, unless that is known now."""
    try:
        if isinstance(condition, Formula):
            _recording().require(condition, message)
        elif condition < 0:
            raise ValueError(f"expected {message}")
    except ValueError as error:
        raise OperandError(str(error)) from None


def unwrap(number: Any) -> Any:
    """As the builder takes it."""
    if isinstance(number, SymInt):
        return number.formula
    if isinstance(number, Scalar):
        require_open(number.scope)
        return number.number
    return number.item() if isinstance(number, np.generic) else number


def wrap(size: formula.Size) -> Any:
    return size if isinstance(size, int) else SymInt(size)


def is_integer(value: object) -> bool:
    return isinstance(value, int | np.integer | SymInt) and not isinstance(value, bool)


def is_number(value: object) -> bool:
    return isinstance(value, int | float | np.integer | np.floating | np.bool_ | SymInt | Scalar)


def _computed(function: Callable[..., Any], *numbers: Any) -> Any:
    if not all(map(is_number, numbers)):
        return NotImplemented
    _recording()
    operands = [unwrap(number) for number in numbers]
    if function in (operator.floordiv, operator.mod) and is_integer(numbers[0]) and operands[1] == 0:
        raise ZeroDivisionError("integer division or modulo by zero")
    try:
        with locations.from_frames(user_frames()):
            result = calculate(function, *operands)
    except ValueError as error:
        raise OperandError(str(error)) from None
    if isinstance(result, Condition) and function in _SIGNS:
        return SymBool(result, operands[0], _SIGNS[function], operands[1])
    return Scalar(result) if isinstance(result, Number) else wrap(result)


def _operator(function: Any) -> Any:
    return lambda *operands: _computed(function, *operands)


def _both_ways(function: Callable[..., Any]) -> tuple[Any, Any]:
    return _operator(function), lambda a, b: _computed(function, b, a)


class _Arithmetic:
    """Python's operators, on a number that only a call knows."""

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(_operator, _SIGNS)
    __neg__, __pos__, __abs__ = map(_operator, (operator.neg, operator.pos, operator.abs))
    __floor__, __ceil__, __trunc__, __round__ = map(_operator, (math.floor, math.ceil, math.trunc, round))

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other


class SymInt(_Arithmetic):
    """A dynamic size."""

    def __init__(self, size: Formula) -> None:
        self.formula = size

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int if is_asked_by_user(sys._getframe(1)) else type(self)

    def __repr__(self) -> str:
        return repr(self.formula)

    def __hash__(self) -> int:
        return hash(int(self))  # or `size in {1, 2}` would be False, whatever the size

    def __format__(self, spec: str) -> str:
        return repr(self)

    def __index__(self) -> int:
        recording = _recording()
        value = recording.example_of(self.formula, "making it an int")
        for name in symbols(self.formula):
            recording.fixed.setdefault(name, user_line())
        return value

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __pow__(self, exponent: Any) -> Any:
        is_negative = isinstance(exponent, int) and exponent < 0
        return _computed(operator.pow, self, float(exponent) if is_negative else exponent)


class Scalar(_Arithmetic):
    """A float, int or bool that the program computes. With a tensor it promotes as a Python number does."""

    def __init__(self, number: Number) -> None:
        self.number = number
        self.scope: Lifetime | None = None if isinstance(number, Condition) else _recording().scope

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if not is_asked_by_user(sys._getframe(1)):
            return type(self)
        dtype = self.number.dtype
        return bool if dtype is dtypes.bool_ else float if dtype.is_float else int

    def __repr__(self) -> str:
        return f"<{self.number.dtype} number, known when the program runs>"

    def __bool__(self) -> bool:
        raise no_value("`if`, `while`, `and`, `or` or `not` on this number")

    def __float__(self) -> float:
        if isinstance(self.number, Scaled):
            return int(wrap(self.number.size)) * self.number.times / self.number.over
        raise no_value("making this number a Python int or float (write `x ** 0.5` for `math.sqrt(x)`)")

    def __int__(self) -> int:
        return int(float(self))

    def __hash__(self) -> int:
        return hash(float(self))


class SymBool(Scalar):
    """A comparison of dynamic sizes. Python gets the example's answer, and each call checks that it has the same."""

    def __init__(self, condition: Condition, left: formula.Size, sign: str, right: formula.Size) -> None:
        super().__init__(condition)
        self._margin, self._left, self._sign, self._right = condition.formula, left, sign, right

    def __repr__(self) -> str:
        return f"{self._left} {self._sign} {self._right}"

    def __bool__(self) -> bool:
        answer = _recording().example_of(self._margin, "comparing it") >= 0
        taken = self._sign if answer else _OPPOSITES[self._sign]
        margin = next(MARGINS[function] for function, sign in _SIGNS.items() if sign == taken)
        demand(margin(self._left, self._right), f"{self._left} {taken} {self._right}, as at {user_line()}")
        return answer

    def __float__(self) -> float:
        return float(bool(self))
