"""Python's operators as ops of the `arith` dialect, for one element of a linalg body or a vector in a kernel."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

from torch_mlir.dialects import arith

from confluir import dtypes
from confluir.dtypes import DType
from confluir.ir.types import integer

AnyValue = TypeVar("AnyValue", bound="Arithmetic")


def by_kind(on_floats: str, on_signed: str, on_unsigned: str, on_bools: str) -> Callable[[AnyValue, Any], AnyValue]:
    """A method that picks its op by the kind of its operands."""
    names = {"float": on_floats, "int": on_signed, "uint": on_unsigned, "bool": on_bools}
    return lambda self, other: self.apply(f"arith.{names[self.kind]}", other)


def _comparison(relation: str) -> Callable[[AnyValue, Any], AnyValue]:
    def compare(self: AnyValue, other: Any) -> AnyValue:
        if self.dtype.is_float:
            return self.compare(arith.CmpFPredicate["UNE" if relation == "ne" else f"O{relation.upper()}"], other)
        sign = "" if relation in ("eq", "ne") else "s" if self.kind == "int" else "u"
        return self.compare(arith.CmpIPredicate[sign + relation], other)

    return compare


class Arithmetic:
    """A subclass says how an op and a constant are made, and adds the operators whose meaning is its own."""

    dtype: DType

    def apply(self, name: str, *others: Self | float, dtype: DType | None = None, **attributes: Any) -> Self:
        """The op `name` on `self` and `others`. Its result has `dtype`, or else that of `self`."""
        raise NotImplementedError

    def like(self, other: Self | float) -> Self:
        """A plain number as a constant of this type."""
        raise NotImplementedError

    @property
    def kind(self) -> str:
        return self.dtype.kind

    def compare(self, predicate: int, other: Self | float) -> Self:
        name = "arith.cmpf" if self.dtype.is_float else "arith.cmpi"
        return self.apply(name, other, dtype=dtypes.bool_, predicate=integer(int(predicate)))

    def select(self, if_true: Self | float, if_false: Self | float) -> Self:
        model: Any = if_true if isinstance(if_true, Arithmetic) else if_false
        return self.apply("arith.select", model.like(if_true), model.like(if_false), dtype=model.dtype)

    def __invert__(self) -> Self:
        return self ^ -1

    def __rsub__(self, other: float) -> Self:
        return self.like(other) - self

    __add__ = __radd__ = by_kind("addf", "addi", "addi", "ori")
    __mul__ = __rmul__ = by_kind("mulf", "muli", "muli", "andi")
    __sub__ = by_kind("subf", "subi", "subi", "xori")
    __and__ = by_kind("", "andi", "andi", "andi")
    __or__ = by_kind("", "ori", "ori", "ori")
    __xor__ = by_kind("", "xori", "xori", "xori")
    __lshift__ = by_kind("", "shli", "shli", "")
    __rshift__ = by_kind("", "shrsi", "shrui", "")
    __lt__, __le__, __gt__, __ge__ = _comparison("lt"), _comparison("le"), _comparison("gt"), _comparison("ge")
    __eq__: Any = _comparison("eq")
    __ne__: Any = _comparison("ne")
