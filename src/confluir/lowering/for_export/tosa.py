"""What TOSA alone needs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from confluir import dtypes
from confluir.dtypes import DType
from confluir.formula import Size
from confluir.ir import shapes
from confluir.ir.context import create
from confluir.ir.ops import maximum, where
from confluir.ir.tensor import Tensor, active_builder, emit
from confluir.ir.types import builtin_tensor_type


def _view(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """Upstream wants constant sizes, of which one may be left open."""
    if sum(not isinstance(size, int) for size in shape) != 1 or 0 in shape:
        return emit("view", x, shape)
    result = emit("view", x, [size if isinstance(size, int) else -1 for size in shape])
    return Tensor(result.value, shape, x.dtype)


def _narrowed(name: str, position: int, *operands: Any) -> Any:
    dtype: DType | int | None = operands[position]
    if dtype is None or dtypes.lookup(dtype) is not dtypes.float64:
        return NotImplemented
    return emit(name, *operands[:position], dtypes.float32, *operands[position + 1 :])


def _exact_sum(name: str, a: Tensor, b: Tensor, *_: Any) -> Any:
    """Upstream adds and subtracts 64-bit integers in 32 bits."""
    if a.dtype is not dtypes.int64:
        return NotImplemented
    shape, builder = shapes.broadcast(a.shape, b.shape), active_builder.get()
    operands = [builder.as_builtin(x.reshape((1,) * (len(shape) - x.rank) + x.shape)) for x in (a, b)]
    return Tensor(create(f"tosa.{name}", builtin_tensor_type(shape, a.dtype), operands), shape, a.dtype)


def _expm1(x: Tensor) -> Tensor:
    """Upstream's `exp(x) - 1` cancels near 0."""
    half = (x * 0.5).tanh()
    return where(abs(x) < 1, 2 * half / (1 - half), x.exp() - 1)


def _log1p(x: Tensor) -> Tensor:
    """Near 0, the quotient makes up for the rounding of `1 + x`."""
    rounded = x + 1
    return where(rounded == 1, x, where(abs(x) < 1, rounded.log() * (x / (rounded - 1)), rounded.log()))


RULES: dict[str, Callable[..., Any]] = {
    "view": _view,
    "add.Tensor": partial(_exact_sum, "add"),
    "sub.Tensor": partial(_exact_sum, "sub"),
    "neg": lambda x: 0 - x if x.dtype is dtypes.int64 else NotImplemented,  # upstream cannot lower TOSA's on these
    "expm1": _expm1,
    "log1p": _log1p,
    "relu": lambda x: maximum(x, 0),  # upstream clamps infinity to the largest finite value
    "sqrt": lambda x: emit("reciprocal", x.rsqrt()),  # upstream's power takes minus infinity to infinity
    "sinh": lambda x: (x.expm1() - (-x).expm1()) * 0.5,
    "cosh": lambda x: (x.exp() + (-x).exp()) * 0.5,
}

# TOSA has no f64, which some rules use for a little more accuracy.
WITHOUT_F64: dict[str, Callable[..., Any]] = {
    "to.dtype": partial(_narrowed, "to.dtype", 1),
    "full": partial(_narrowed, "full", 2),
}
