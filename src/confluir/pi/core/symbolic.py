"""Python numbers that are not known while a function is recorded: dynamic sizes, and what `item` returns."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from confluir import dtypes, formula
from confluir.formula import Formula, is_equal, is_nonnegative, is_unequal, product, symbols
from confluir.ir import locations, shapes
from confluir.ir.tensor import Number, as_tensor, emit, number_dtype
from confluir.ir.tensor import Tensor as Value
from confluir.pi.core.errors import OperandError, Refused, no_value, user_frames, user_line
from confluir.pi.core.recording import Recording, current, require_open
from confluir.pi.core.storage import Scope

# Each comparison of sizes, as a formula that is nonnegative where it holds, and the opposite comparison.
_COMPARISONS: dict[str, tuple[Callable[[Any, Any], Any], str]] = {
    "==": (is_equal, "!="),
    "!=": (is_unequal, "=="),
    "<": (lambda a, b: b - a - 1, ">="),
    "<=": (lambda a, b: b - a, ">"),
    ">": (lambda a, b: a - b - 1, "<="),
    ">=": (lambda a, b: a - b, "<"),
}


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
        return Number(number.value)
    return number.item() if isinstance(number, np.generic) else number


def wrap(size: formula.Size) -> Any:
    return size if isinstance(size, int) else SymInt(size)


def is_integer(value: object) -> bool:
    return isinstance(value, int | np.integer | SymInt) and not isinstance(value, bool)


def is_number(value: object) -> bool:
    return isinstance(value, int | float | np.integer | np.floating | np.bool_ | SymInt | Scalar)


def _computed(function: Callable[..., Value], *numbers: Any) -> Any:
    """As Python would compute it: in 64 bits, and in floats if any operand is one."""
    if not all(map(is_number, numbers)):
        return NotImplemented
    _recording()
    operands = [unwrap(number) for number in numbers]
    dtype = max((number_dtype(operand) for operand in operands), key=lambda dtype: dtype.category)
    if function is operator.truediv:
        dtype = dtypes.float64
    elif dtype is dtypes.bool_ and function not in (operator.and_, operator.or_, operator.xor):
        dtype = dtypes.int64
    with locations.from_frames(user_frames()):
        return Scalar(function(*(as_tensor(operand, dtype) for operand in operands)))


def _on_numbers(function: Callable[..., Any]) -> tuple[Any, Any]:
    return (lambda a, b: _computed(function, a, b)), (lambda a, b: _computed(function, b, a))


def _on_sizes(function: Callable[..., Any]) -> tuple[Any, Any]:
    def apply(a: Any, b: Any) -> Any:
        if not (is_integer(a) and is_integer(b)) and not isinstance(a, bool) and not isinstance(b, bool):
            return _computed(function, a, b)
        if function in (operator.floordiv, operator.mod):
            if isinstance(b, SymInt):
                demand(b.formula - 1, f"the divisor {b} to be positive")
            elif b == 0:
                raise ZeroDivisionError("integer division or modulo by zero")
        return wrap(function(unwrap(a), unwrap(b)))

    return apply, lambda a, b: apply(b, a)


def _comparison(sign: str, function: Callable[..., Any]) -> Any:
    def compare(self: SymInt, other: Any) -> Any:
        if not isinstance(other, int | np.integer | SymInt):
            return _computed(function, self, other)
        holds = _COMPARISONS[sign][0](self.formula, unwrap(other))
        if is_nonnegative(holds) or is_nonnegative(-1 - holds):
            return is_nonnegative(holds)
        return SymBool(self.formula, sign, unwrap(other))

    return compare


class SymInt:
    """A dynamic size."""

    def __init__(self, size: Formula) -> None:
        self.formula = size

    def __repr__(self) -> str:
        return repr(self.formula)

    def __hash__(self) -> int:
        return hash(int(self))  # or `size in {1, 2}` would be False, whatever the size

    def __format__(self, spec: str) -> str:
        return repr(self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __index__(self) -> int:
        recording = _recording()
        value = recording.example_of(self.formula, "making it an int")
        for name in symbols(self.formula):
            recording.fixed.setdefault(name, user_line())
        return value

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Any:
        return wrap(-self.formula)

    def __abs__(self) -> Any:
        return wrap(formula.maximum(self.formula, -self.formula))

    def __pow__(self, exponent: Any) -> Any:
        if isinstance(exponent, int):
            return wrap(product([self.formula] * exponent)) if exponent >= 0 else self ** float(exponent)
        return _computed(operator.pow, self, exponent)

    def __mul__(self, other: Any) -> Any:
        result = _on_sizes(operator.mul)[0](self, other)
        if isinstance(other, float):
            result.ratio = self.formula, other, 1
        return result

    def __truediv__(self, other: Any) -> Any:
        result = _computed(operator.truediv, self, other)
        if isinstance(other, int | float):
            result.ratio = self.formula, 1, other
        return result

    __rmul__ = __mul__
    __pos__ = __floor__ = __ceil__ = __trunc__ = __round__ = lambda self: self
    __add__, __radd__ = _on_sizes(operator.add)
    __sub__, __rsub__ = _on_sizes(operator.sub)
    __floordiv__, __rfloordiv__ = _on_sizes(operator.floordiv)
    __mod__, __rmod__ = _on_sizes(operator.mod)
    __rtruediv__, __rpow__ = _on_numbers(operator.truediv)[1], _on_numbers(operator.pow)[1]
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)


class Scalar:
    """A float, int or bool that the program computes. With a tensor it promotes as a Python number does."""

    def __init__(self, value: Value) -> None:
        self.value = value
        self.scope: Scope | None = _recording().scope
        # Set if it is `size * times / over`, so that rounding it gives a size again.
        self.ratio: tuple[Formula, float, float] | None = None

    def __repr__(self) -> str:
        return f"<{self.value.dtype} number, known when the program runs>"

    def __bool__(self) -> bool:
        raise no_value("`if`, `while`, `and`, `or` or `not` on this number")

    def __float__(self) -> float:
        if self.ratio:
            return int(SymInt(self.ratio[0])) * self.ratio[1] / self.ratio[2]
        raise no_value("making this number a Python int or float (write `x ** 0.5` for `math.sqrt(x)`)")

    def __int__(self) -> int:
        return int(float(self))

    def __floor__(self) -> Any:
        if self.ratio:
            return wrap(shapes.scaled(*self.ratio))
        return _computed(lambda x: x.floor().to(dtypes.int64), self)

    def __ceil__(self) -> Any:
        if self.ratio:
            return wrap(-shapes.scaled(self.ratio[0], -self.ratio[1], self.ratio[2]))
        return _computed(lambda x: emit("ceil", x).to(dtypes.int64), self)

    def __round__(self) -> Any:
        return _computed(lambda x: emit("round", x).to(dtypes.int64), self)

    def __hash__(self) -> int:
        return hash(float(self))

    def __neg__(self) -> Any:
        return _computed(operator.neg, self)

    def __abs__(self) -> Any:
        return _computed(operator.abs, self)

    __add__, __radd__ = _on_numbers(operator.add)
    __sub__, __rsub__ = _on_numbers(operator.sub)
    __mul__, __rmul__ = _on_numbers(operator.mul)
    __truediv__, __rtruediv__ = _on_numbers(operator.truediv)
    __floordiv__, __rfloordiv__ = _on_numbers(operator.floordiv)
    __mod__, __rmod__ = _on_numbers(operator.mod)
    __pow__, __rpow__ = _on_numbers(operator.pow)
    __and__, __rand__ = _on_numbers(operator.and_)
    __or__, __ror__ = _on_numbers(operator.or_)
    __eq__, __ne__ = _on_numbers(operator.eq)[0], _on_numbers(operator.ne)[0]
    __lt__, __gt__ = _on_numbers(operator.lt)
    __le__, __ge__ = _on_numbers(operator.le)


class SymBool(Scalar):
    """A comparison of dynamic sizes. Python gets the example's answer, and each call checks that it has the same."""

    ratio = scope = None

    def __init__(self, left: formula.Size, sign: str, right: formula.Size) -> None:
        self._left, self._sign, self._right = left, sign, right

    def __repr__(self) -> str:
        return f"{self._left} {self._sign} {self._right}"

    def __bool__(self) -> bool:
        answer = _recording().example_of(self._margin(self._sign), "comparing it") >= 0
        taken = self._sign if answer else _COMPARISONS[self._sign][1]
        demand(self._margin(taken), f"{self._left} {taken} {self._right}, as at {user_line()}")
        return answer

    def __float__(self) -> float:
        return float(bool(self))

    @property
    def value(self) -> Value:  # type: ignore[override]
        _recording()
        return as_tensor(self._margin(self._sign), dtypes.int64) >= 0

    def _margin(self, sign: str) -> formula.Size:
        return _COMPARISONS[sign][0](self._left, self._right)
