"""One element inside a linalg body. It knows its dtype, so each operator picks the signed, unsigned or float op."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch_mlir import ir

from confluir import dtypes
from confluir.dtypes import DType
from confluir.ir.arithmetic import Arithmetic, by_kind
from confluir.ir.context import create
from confluir.ir.types import element_type, integer


class Scalar(Arithmetic):
    def __init__(self, value: ir.Value, dtype: DType) -> None:
        self.value, self.dtype = value, dtype

    def like(self, other: Scalar | float) -> Scalar:
        return other if isinstance(other, Scalar) else constant(other, self.dtype)

    def apply(self, name: str, *others: Scalar | float, dtype: DType | None = None, **attributes: Any) -> Scalar:
        operands, dtype = [self.value, *(self.like(other).value for other in others)], dtype or self.dtype
        return Scalar(create(name, element_type(dtype), operands, **attributes), dtype)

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
        return self.apply(f"arith.{name}", dtype=dtype)

    def __neg__(self) -> Scalar:
        return self.apply("arith.negf") if self.dtype.is_float else self.like(0) - self

    __truediv__ = by_kind("divf", "divsi", "divui", "divui")  # truncates integers
    fmod = by_kind("remf", "remsi", "remui", "remui")
    maximum = by_kind("maximumf", "maxsi", "maxui", "ori")
    minimum = by_kind("minimumf", "minsi", "minui", "andi")


def constant(value: float, dtype: DType) -> Scalar:
    """A number converted as PyTorch converts it: integers wrap, and floats round."""
    type_ = element_type(dtype)
    if dtype.is_float:
        with np.errstate(over="ignore"):
            attribute = ir.FloatAttr.get(type_, float(np.float64(value).astype(dtype.wide.numpy)))
    else:
        attribute = integer(int(bool(value)) if dtype is dtypes.bool_ else int(value), dtype.bits)
    return Scalar(create("arith.constant", type_, value=attribute), dtype)
