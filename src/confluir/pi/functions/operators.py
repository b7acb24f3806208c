"""Python's operators on tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np

from confluir.pi.core.execution import assign
from confluir.pi.core.ops import aten
from confluir.pi.core.symbolic import is_number
from confluir.pi.core.tensor import Tensor

_ARITHMETIC = {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "floordiv": "floor_divide"}
_ARITHMETIC |= {"mod": "remainder", "pow": "pow", "lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift"}
_ARITHMETIC |= {name: f"bitwise_{name}" for name in ("and", "or", "xor")}
_COMMUTATIVE = ("add", "mul", "and", "or", "xor")


def _binary(name: str, *, swapped: bool = False, in_place: bool = False) -> Callable[[Tensor, Any], Any]:
    def operator(self: Tensor, other: Any) -> Any:
        if not (isinstance(other, Tensor | np.ndarray) or is_number(other)):
            return NotImplemented
        result = getattr(aten, name)(*((other, self) if swapped else (self, other)))
        return assign(self, result) if in_place else result

    return operator


def _with_number_first(name: str, function: Callable[[Tensor, Any], Any]) -> Callable[[Tensor, Any], Any]:
    """Keeps the number at full precision, where making it a tensor would round it to a half."""
    return lambda self, other: function(self, other) if is_number(other) else _binary(name, swapped=True)(self, other)


OPERATORS: dict[str, Callable[..., Any]] = {
    **{f"__{name}__": _binary(name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "matmul")},
    **{f"__{sign}__": _binary(name) for sign, name in _ARITHMETIC.items()},
    **{f"__r{sign}__": _binary(name, swapped=sign not in _COMMUTATIVE) for sign, name in _ARITHMETIC.items()},
    **{f"__i{sign}__": _binary(name, in_place=True) for sign, name in _ARITHMETIC.items()},
    "__rmatmul__": _binary("matmul", swapped=True),
    "__rsub__": _with_number_first("sub", lambda self, number: aten.rsub(self, number)),
    "__rtruediv__": _with_number_first("div", lambda self, number: aten.reciprocal(self) * number),
    "__neg__": lambda self: aten.neg(self),
    "__pos__": lambda self: self,
    "__abs__": lambda self: aten.abs(self),
    "__invert__": lambda self: aten.bitwise_not(self),
}
