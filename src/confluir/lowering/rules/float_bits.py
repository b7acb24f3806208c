"""Ops on how a float is represented."""

import math
from collections.abc import Sequence

from confluir import dtypes
from confluir.errors import UnsupportedError
from confluir.ir import ops, shapes
from confluir.ir.ops import isnan, where
from confluir.ir.tensor import Tensor, as_tensor, emit, result_type
from confluir.lowering.registry import rule

_FRACTION_BITS, _EXPONENT_MASK, _EXPONENT_OF_HALF = 52, 0x7FF, 1022  # of f64


def _bits(x: Tensor) -> Tensor:
    return emit("view.dtype", x, dtypes.lookup(f"int{x.dtype.bits}"))


@rule("aten.nextafter")
def nextafter(x: Tensor, goal: Tensor) -> Tensor:
    dtype = result_type(x, goal)
    x, goal = x.to(dtype), goal.to(dtype)
    bits = _bits(x)
    following = where((x < goal) == (x > 0), bits + 1, bits - 1).where(x != 0, (_bits(goal) & bits.dtype.lowest) | 1)
    return where(isnan(x) | isnan(goal), math.nan, emit("view.dtype", following, dtype).where(x != goal, goal))


@rule("aten.frexp.Tensor")
def frexp(x: Tensor) -> list[Tensor]:
    wide = x.to(dtypes.float64)
    is_tiny = abs(wide) < 2.0**-1000  # subnormal numbers have no exponent to read
    bits = _bits((wide * 2.0**64).where(is_tiny, wide))
    exponent = ((bits >> _FRACTION_BITS) & _EXPONENT_MASK) - _EXPONENT_OF_HALF
    mantissa = emit("view.dtype", bits - (exponent << _FRACTION_BITS), dtypes.float64)
    is_plain = (wide != 0) & (abs(wide) < math.inf)
    return [mantissa.to(x.dtype).where(is_plain, x), (exponent - is_tiny * 64).where(is_plain, 0).to(dtypes.int32)]


@rule("aten.hash_tensor")
def hash_tensor(x: Tensor, dims: Sequence[int], keepdim: bool, mode: int) -> Tensor:
    """The exclusive or of all elements, as 64 bits each."""
    if mode != 0:
        raise UnsupportedError(f"mode {mode} is not known")
    bits, places = _bits(x.to(dtypes.float64)) if x.dtype.is_float else x.to(dtypes.int64), ops.arange(64)
    digits = (bits.unsqueeze(-1) >> places) & as_tensor(1, dtypes.int64)
    parities = digits.sum(x.axes(dims)) & 1 if x.rank else digits
    return (parities << places).sum(-1).to(dtypes.uint64).reshape(shapes.reduced(x.shape, x.axes(dims), keepdim))
