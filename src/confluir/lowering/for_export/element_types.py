"""Upstream takes many unsigned values for signed, and promotes, converts and accumulates by rules of its own.

So arithmetic is left to it only on operands of one type: i32, i64, f32 or f64.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from confluir import dtypes
from confluir.dtypes import DType
from confluir.errors import UnsupportedError
from confluir.ir.builder import active_builder
from confluir.ir.inference import INFERENCE
from confluir.ir.ops import full
from confluir.ir.tensor import Operand, Tensor, TensorType, as_tensor, emit, result_type

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_SCALED = ("add", "sub")
_WITH_SCALAR_FORM = (*_COMPARISONS, *_SCALED, "mul", "div", "remainder", "fmod")
_BITWISE = tuple(f"bitwise_{name}.Tensor" for name in ("and", "or", "xor"))
_BINARY = (
    *(f"{name}.{overload}" for name in _WITH_SCALAR_FORM for overload in ("Tensor", "Scalar")),
    *("div.Tensor_mode", "div.Scalar_mode", "pow.Tensor_Tensor", "pow.Tensor_Scalar", "maximum", "minimum"),
    *("bitwise_left_shift.Tensor", "bitwise_right_shift.Tensor", "atan2", "matmul", *_BITWISE),
)
_UNARY = (
    *("abs", "neg", "relu", "gelu", "floor", "ceil", "round", "trunc", "sqrt", "rsqrt", "reciprocal", "erf", "sigmoid"),
    *("exp", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "amax", "amin", "sort"),
    *("cummax", "cummin", "logcumsumexp"),
    *(f"max_pool{rank}d{variant}" for rank in (1, 2, 3) for variant in ("", "_with_indices")),
)
_MULTIPLIED_OUT = range(-8, 9)
_ACCUMULATING = ("sum.dim_IntList", "prod.dim_int", "cumsum", "cumprod")


def carrier(dtype: DType) -> DType:
    """The type in which upstream computes on `dtype` correctly."""
    if dtype is dtypes.uint64:
        raise UnsupportedError("no signed type holds uint64")
    if dtype.is_float or dtype is dtypes.int32:
        return dtype.wide
    return dtypes.int32 if dtype.bits < 32 else dtypes.int64


def _as_inferred(result: Any, inferred: Any) -> Any:
    if isinstance(inferred, TensorType):
        return result.to(inferred.dtype)
    return [tensor.to(type_.dtype) for tensor, type_ in zip(result, inferred, strict=True)]


def _unary(name: str, x: Tensor, *settings: Any) -> Any:
    if name in ("floor", "ceil", "round", "trunc") and not x.dtype.is_float:
        return x
    inferred = INFERENCE[f"aten.{name}"](x, *settings)
    dtype = inferred.dtype if isinstance(inferred, TensorType) else x.dtype
    return _as_inferred(emit(name, x.to(carrier(dtype)), *settings), inferred)


def _binary(name: str, a: Tensor, b: Operand, *settings: Any) -> Tensor:
    inferred = INFERENCE[f"aten.{name}"](a, b, *settings)
    common = result_type(a, b) if name.partition(".")[0] in _COMPARISONS else inferred.dtype
    wide = common if name in _BITWISE and common is dtypes.bool_ else carrier(common)
    a = a.to(common).to(wide)
    if isinstance(b, Tensor):
        b = (b if b.rank == 0 and common.is_float else b.to(common)).to(wide)
    elif isinstance(b, bool):
        b = int(b)
    elif isinstance(b, int) and common.is_integer and not name.startswith("pow."):
        b = int(np.array(b).astype(common.numpy))  # it wraps in the narrow type, and not in the carrier
    return emit(name, a, b, *settings).to(inferred.dtype)


def _accumulating(name: str, x: Tensor, *settings: Any) -> Tensor:
    dtype = INFERENCE[f"aten.{name}"](x, *settings).dtype
    x = x.to(dtype).to(dtypes.int64 if dtype.is_integer else carrier(dtype))
    return (emit(name, x, *settings[:-1]) if x.rank else x).to(dtype)


def _converted(x: Tensor, dtype: DType | int, *_: Any) -> Any:
    dtype = dtypes.lookup(dtype)
    if dtype is x.dtype:
        return x
    if dtype is dtypes.bool_:
        return x != 0
    if x.dtype.kind == "uint" and (dtype.is_float or dtype.bits > x.dtype.bits):
        # The mask undoes a sign extension.
        result = _cast(x, carrier(x.dtype)) & int(x.dtype.highest)
        return result if result.dtype is dtype else _cast(result, dtype)
    if dtype.kind == "uint" and not x.dtype.is_integer:
        return _cast(_cast(x, carrier(dtype)), dtype)
    return NotImplemented


def _cast(x: Tensor, dtype: DType) -> Tensor:
    return emit("to.dtype", x, dtype)


def _full(shape: Any, value: Any, dtype: DType | int | None, *_: Any) -> Any:
    """Upstream would make the number in f64 or i64 first."""
    if shape or not isinstance(value, int | float):
        return NotImplemented
    dtype = INFERENCE["aten.full"](shape, value, dtype).dtype
    stored = carrier(dtype) if dtype.kind == "uint" else dtype
    with np.errstate(all="ignore"):
        return active_builder.get().literal(np.array(value).astype(stored.numpy)).to(dtype)


def _pad(x: Tensor, amounts: Any, value: float) -> Tensor:
    value = value if x.dtype.is_float else int(value)
    return emit("constant_pad_nd", x if x.dtype.is_signed else x.to(carrier(x.dtype)), amounts, value).to(x.dtype)


def _where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    dtype = result_type(a, b)
    wide = carrier(dtype) if dtype.kind == "uint" else dtype
    return emit("where.self", condition, a.to(dtype).to(wide), b.to(dtype).to(wide)).to(dtype)


def _fmod(a: Tensor, b: Tensor) -> Tensor:
    """Upstream's decomposition gives `aten.div` an integer result, which that op never has."""
    if result_type(a, b).is_float:
        return _binary("fmod.Tensor", a, b)
    return a - emit("div.Tensor_mode", a, b, "trunc") * b


def _power(x: Tensor, exponent: Operand) -> Tensor:
    """Upstream has no integer power, and many compilers' `pow` fails on a negative base."""
    dtype = result_type(x, exponent)
    if not isinstance(exponent, int | float):
        return _binary("pow.Tensor_Scalar", x, exponent)
    wide = x.to(dtype).to(carrier(dtype))
    if abs(exponent) == 0.5:
        return (wide.sqrt() if exponent > 0 else wide.rsqrt()).to(dtype)
    if not (exponent in _MULTIPLIED_OUT if dtype.is_float else exponent >= 0):
        return _binary("pow.Tensor_Scalar", x, exponent)
    if exponent == 0:
        return full(x.shape, 1, dtype)
    result = wide = wide if exponent > 0 else emit("reciprocal", wide)
    for digit in f"{abs(int(exponent)):b}"[1:]:
        result = result * result * wide if digit == "1" else result * result
    return result.to(dtype)


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    operands = [None if tensor is None else tensor.to(carrier(x.dtype)) for tensor in (x, weight, bias)]
    return emit("convolution", *operands, *settings).to(x.dtype)


def _with_tensors(name: str, a: Tensor, b: Operand, *settings: Any) -> Tensor:
    """Upstream refuses numbers beyond a type's finite range, and sends others through f64."""
    b = as_tensor(b, a.dtype)
    if name in _SCALED and (isinstance(settings[0], bool) or settings[0] != 1):
        return emit(f"{name}.Tensor", a, b * settings[0])
    return emit(f"{name}.Tensor", a, b, *settings)


RULES: dict[str, Callable[..., Any]] = {
    **{name: partial(_unary, name) for name in _UNARY},
    **{name: partial(_binary, name) for name in _BINARY},
    **{name: partial(_accumulating, name) for name in _ACCUMULATING},
    "to.dtype": _converted,
    "full": _full,
    "constant_pad_nd": _pad,
    "pow.Tensor_Scalar": _power,
    "fmod.Scalar": lambda a, b: emit("fmod.Tensor", a, as_tensor(b, result_type(a, b))),
    "div.Scalar_mode": lambda a, b, mode: emit("div.Tensor_mode", a, as_tensor(b, result_type(a, b)), mode),
    "convolution": _convolution,
    "where.self": _where,
    "fmod.Tensor": _fmod,
}

EXPLICIT_OPERANDS: dict[str, Callable[..., Any]] = {
    **{f"{name}.Scalar": partial(_with_tensors, name) for name in _WITH_SCALAR_FORM},
    **{f"{name}.Tensor": partial(_with_tensors, name) for name in _SCALED},
}
