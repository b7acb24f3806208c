"""Checks and readings of the arguments that many functions take."""

from typing import Any

import numpy as np

from confluir.dtypes import DType
from confluir.pi.core import options
from confluir.pi.core.errors import ArgumentError, OperandError
from confluir.pi.core.sizes import demand_equal
from confluir.pi.core.tensor import Tensor


def require_tensor(value: Any, what: str = "input") -> Tensor:
    if not isinstance(value, Tensor):
        raise ArgumentError(f"{what}: expected a pi.Tensor, got {describe_type(value)}")
    return value


def require_rank(x: Tensor, ranks: Any, what: str) -> None:
    if require_tensor(x, what).ndim not in ranks:
        raise OperandError(f"{what}: expected a rank of {' or '.join(map(str, ranks))}, got {x._summary}")


def require_shape(x: Tensor, shape: Any, what: str) -> None:
    require_rank(x, [len(shape)], what)
    for dim, (size, wanted) in enumerate(zip(x.shape, shape, strict=True)):
        demand_equal(size, wanted, f"dimension {dim} of {what}")


def describe_type(value: Any) -> str:
    name = type(value).__qualname__
    if isinstance(value, np.ndarray):
        return "a NumPy array (pi.from_numpy converts it)"
    is_torch = type(value).__module__.startswith("torch")
    return f'torch\'s {name} (a function that uses pi is captured with frontend="pi")' if is_torch else name


def requested_dtype(*args: Any, dtype: Any = None, device: Any = None, **disregarded: Any) -> DType | None:
    """From the arguments of `to`."""
    if unknown := disregarded.keys() - {"non_blocking", "memory_format"}:
        raise ArgumentError(f"to got an unexpected argument {unknown.pop()!r}")
    for argument in (*args, device):
        if isinstance(argument, Tensor) or options.is_dtype(argument):
            dtype = getattr(argument, "dtype", argument)
        elif isinstance(argument, str | options.device) or type(argument) is int:
            options.device(argument)
        elif not isinstance(argument, bool | None):
            raise ArgumentError(f"to: expected a pi dtype, a device or a tensor, got {argument!r}")
    return None if dtype is None else options.as_dtype(dtype)
