"""One element inside a linalg body. It knows its dtype, so each operator picks the signed, unsigned or float op."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import arith

from confluir import dtypes
from confluir.dtypes import DType
from confluir.ir.context import create
from confluir.ir.types import element_type, integer


def _arithmetic(on_floats: str, on_signed: str, on_unsigned: str, on_bools: str) -> Callable[[Scalar, Any], Scalar]:
    def apply(self: Scalar, other: Any) -> Scalar:
        name = {"float": on_floats, "int": on_signed, "uint": on_unsigned, "bool": on_bools}[self.dtype.kind]
        return self.apply(f"arith.{name}", other)

    return apply


def _comparison(relation: str) -> Callable[[Scalar, Any], Scalar]:
    def compare(self: Scalar, other: Any) -> Scalar:
        if self.dtype.is_float:
            name, predicate = "cmpf", arith.CmpFPredicate[("UNE" if relation == "ne" else f"O{relation}").upper()]
        else:
            sign = "" if relation in ("eq", "ne") else "s" if self.dtype.is_signed else "u"
            name, predicate = "cmpi", arith.CmpIPredicate[sign + relation]
        operands, truth = [self.value, self.like(other).value], element_type(dtypes.bool_)
        return Scalar(create(f"arith.{name}", truth, operands, predicate=integer(int(predicate))), dtypes.bool_)

    return compare


class Scalar:
    def __init__(self, value: ir.Value, dtype: DType) -> None:
        self.value, self.dtype = value, dtype

    def like(self, other: Scalar | float) -> Scalar:
        return other if isinstance(other, Scalar) else constant(other, self.dtype)

    def apply(self, name: str, *others: Scalar | float) -> Scalar:
        operands = [self.value, *(self.like(other).value for other in others)]
        return Scalar(create(name, self.value.type, operands), self.dtype)

    def select(self, if_true: Scalar, if_false: Scalar | float) -> Scalar:
        operands = [self.value, if_true.value, if_true.like(if_false).value]
        return Scalar(create("arith.select", if_true.value.type, operands), if_true.dtype)

    def check(self, message: str) -> None:
        """Fail the call unless this holds."""
        create("cf.assert", None, [self.value], msg=ir.StringAttr.get(message))

    def to(self, dtype: DType) -> Scalar:
        source = self.dtype
        if dtype is source:
            return self
        if dtype is dtypes.bool_:
            return self != 0
        if source.wide is not source and dtype is not source.wide:
            return self.to(source.wide).to(dtype)
        if dtype.wide is not dtype and source is not dtype.wide:
            return self.to(dtype.wide).to(dtype)
        if source.is_float and dtype.is_integer and dtype not in (dtypes.int32, dtypes.int64, dtypes.uint64):
            return self.to(dtypes.int64 if dtype.bits == 32 else dtypes.int32).to(dtype)  # so that it wraps
        if source.is_float == dtype.is_float and source.bits == dtype.bits:
            return Scalar(self.value, dtype)
        if source.is_float and dtype.is_float:
            name = "extf" if dtype.bits > source.bits else "truncf"
        elif source.is_float:
            name = "fptosi" if dtype.is_signed else "fptoui"
        elif dtype.is_float:
            name = "sitofp" if source.is_signed else "uitofp"
        else:
            name = "trunci" if dtype.bits < source.bits else "extsi" if source.is_signed else "extui"
        return Scalar(create(f"arith.{name}", element_type(dtype), [self.value]), dtype)

    def __neg__(self) -> Scalar:
        return self.apply("arith.negf") if self.dtype.is_float else self.like(0) - self

    def __invert__(self) -> Scalar:
        return self ^ -1

    __add__ = __radd__ = _arithmetic("addf", "addi", "addi", "ori")
    __mul__ = __rmul__ = _arithmetic("mulf", "muli", "muli", "andi")
    __sub__ = _arithmetic("subf", "subi", "subi", "xori")
    __truediv__ = _arithmetic("divf", "divsi", "divui", "divui")  # truncates integers
    __and__ = _arithmetic("", "andi", "andi", "andi")
    __or__ = _arithmetic("", "ori", "ori", "ori")
    __xor__ = _arithmetic("", "xori", "xori", "xori")
    __lshift__ = _arithmetic("", "shli", "shli", "")
    __rshift__ = _arithmetic("", "shrsi", "shrui", "")
    fmod = _arithmetic("remf", "remsi", "remui", "remui")
    maximum = _arithmetic("maximumf", "maxsi", "maxui", "ori")
    minimum = _arithmetic("minimumf", "minsi", "minui", "andi")
    __lt__, __le__, __gt__, __ge__ = _comparison("lt"), _comparison("le"), _comparison("gt"), _comparison("ge")
    __eq__: Any = _comparison("eq")
    __ne__: Any = _comparison("ne")


def constant(value: float, dtype: DType) -> Scalar:
    """A number converted as PyTorch converts it: integers wrap, and floats round."""
    type_ = element_type(dtype)
    if dtype.is_float:
        with np.errstate(over="ignore"):
            attribute = ir.FloatAttr.get(type_, float(np.float64(value).astype(dtype.wide.numpy)))
    else:
        attribute = integer(int(bool(value)) if dtype is dtypes.bool_ else int(value), dtype.bits)
    return Scalar(create("arith.constant", type_, value=attribute), dtype)
