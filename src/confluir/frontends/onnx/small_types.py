"""Floats of up to 8 bits and integers of 2 or 4. As in NumPy, each element takes a byte.

Nothing computes on them: they are decoded to a plain type, and encoded from one.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any

import ml_dtypes
import numpy as np
from onnx import helper

from confluir import dtypes
from confluir.formula import Size
from confluir.frontends.onnx.builder import tensor
from confluir.ir import ops
from confluir.ir.tensor import Tensor, emit

# By ONNX's code.
SMALL_TYPES: dict[int, np.dtype[Any]] = {
    code: dtype
    for code in helper.get_all_tensor_dtypes()
    if (dtype := helper.tensor_dtype_to_np_dtype(code)).itemsize == 1 and dtype.type.__module__ == "ml_dtypes"
}


@dataclass(frozen=True, eq=False)
class Encoded:
    bits: Tensor  # of uint8
    dtype: np.dtype[Any]

    def __str__(self) -> str:
        return f"one of {self.dtype}, which few ops support"

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.bits.shape


def tensor_or_encoded(value: Any) -> Tensor | Encoded:
    if isinstance(value, np.ndarray) and value.dtype in SMALL_TYPES.values():
        return Encoded(tensor(value.view(np.uint8)), value.dtype)
    return value if isinstance(value, Encoded) else tensor(value)


def type_code(x: Tensor | Encoded) -> int:
    return helper.np_dtype_to_tensor_dtype(x.dtype if isinstance(x, Encoded) else x.dtype.numpy)


def moving(converter: Callable[..., Tensor]) -> Callable[..., Any]:
    """For an op that only moves the elements of its first input."""

    @wraps(converter)
    def convert(x: Tensor | Encoded, *others: Any, **attributes: Any) -> Tensor | Encoded:
        if isinstance(x, Encoded):
            return Encoded(converter(x.bits, *others, **attributes), x.dtype)
        return converter(x, *others, **attributes)

    return convert


def is_integer(dtype: np.dtype[Any]) -> bool:
    return "int" in dtype.name


def decoded(x: Tensor | Encoded) -> Tensor:
    """As int8 or f32, which hold every value."""
    if isinstance(x, Tensor):
        return x
    if not is_integer(x.dtype):
        return emit("index.Tensor", tensor(_values(x.dtype)), [x.bits.to(dtypes.int64)])
    limits = ml_dtypes.iinfo(x.dtype)
    return ((x.bits.to(dtypes.int8) - limits.min) & (limits.max - limits.min)) + limits.min


def encoded(x: Tensor, dtype: np.dtype[Any], saturate: bool = True, round_mode: str = "up") -> Encoded:
    if is_integer(dtype):
        limits = ml_dtypes.iinfo(dtype)
        if x.dtype.is_float:  # what is out of range is undefined, and 0 in NumPy
            x = x.where((x > limits.min - 1) & (x < limits.max + 1), 0)
        bits = x.to(dtypes.int64) & ((1 << limits.bits) - 1)
    elif ml_dtypes.finfo(dtype).nmant == 0:
        bits = _power_of_two(abs(x.to(dtypes.float32)), saturate, round_mode)
    else:
        bits = _small_float(x.to(dtypes.float64), dtype, saturate)
    return Encoded(bits.to(dtypes.uint8), dtype)


@cache
def _values(dtype: np.dtype[Any]) -> np.ndarray:
    return np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)


def _small_float(x: Tensor, dtype: np.dtype[Any], saturate: bool) -> Tensor:
    """The nearest value's bits, ties to even."""
    limits = ml_dtypes.finfo(dtype)

    def bits_of(value: float) -> int:
        return int(np.array(value).astype(dtype).view(np.uint8))

    size = ops.minimum(abs(x), 4 * float(limits.max)).where(~ops.isnan(x), 0)
    exponent = ops.maximum((emit("view.dtype", size, dtypes.int64) >> 52) - 1023, limits.minexp)
    units = emit("round", size * emit("view.dtype", (1023 + limits.nmant - exponent) << 52, dtypes.float64))
    bits = ((exponent - limits.minexp) << limits.nmant) + units.to(dtypes.int64)
    largest, sign = bits_of(float(limits.max)), 1 << (limits.bits - 1)
    bits = bits.where(bits <= largest, largest if saturate else bits_of(math.inf))
    is_negative = emit("view.dtype", x, dtypes.int64) < 0
    is_negative = is_negative if bits_of(-0.0) else is_negative & (bits != 0)  # where -0 would be the bits of NaN
    return ops.where(ops.isnan(x), bits_of(math.nan), bits) | ops.where(is_negative, sign, 0)


def _power_of_two(size: Tensor, saturate: bool, round_mode: str) -> Tensor:
    """f32's exponent alone, where 255 is NaN and 0 is 2**-127."""
    carry = {"up": (1 << 23) - 1, "nearest": 1 << 22, "down": 0}[round_mode]
    # Doubling makes the smallest powers normal numbers.
    is_tiny = size < 1
    doubled = ops.maximum(size * 2, 2.0**-126).where(is_tiny, size)
    bits = ((emit("view.dtype", doubled, dtypes.int32).to(dtypes.int64) + carry) >> 23) - is_tiny.to(dtypes.int64)
    fits = ~ops.isnan(size) if saturate else (size >= 2.0**-127) & (size <= 2.0**127)
    return ops.minimum(bits, 254).where(fits, 255)
