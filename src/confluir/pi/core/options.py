"""Dtypes, devices and memory formats, in the spellings that PyTorch accepts."""

import enum
from typing import Any

import numpy as np

from confluir import dtypes
from confluir.dtypes import DType
from confluir.pi.core.errors import ArgumentError, Refused

_PYTHON_TYPES = {bool: dtypes.bool_, int: dtypes.int64, float: dtypes.float64}


class device:
    """Only the CPU exists."""

    type, index = "cpu", None

    def __init__(self, type: Any = "cpu", index: int | None = None) -> None:
        if str(type).partition(":")[0] != "cpu":
            raise Refused(f"only the device 'cpu' is supported, not {type!r}")

    def __repr__(self) -> str:
        return "device(type='cpu')"

    def __str__(self) -> str:
        return "cpu"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, device)

    def __hash__(self) -> int:
        return hash("cpu")


class memory_format(enum.Enum):
    """Accepted and disregarded: the compiler chooses every layout."""

    contiguous_format, preserve_format, channels_last, channels_last_3d = range(4)


class layout(enum.Enum):
    strided = 0


def is_dtype(value: object) -> bool:
    return isinstance(value, DType) or (isinstance(value, type) and value in _PYTHON_TYPES)


def as_dtype(value: Any) -> DType:
    if not is_dtype(value):
        raise ArgumentError(f"dtype: expected a pi dtype such as pi.float32, got {value!r}")
    return _PYTHON_TYPES.get(value, value)


def dtype_of(data: np.ndarray | np.generic) -> DType:
    names = [dtype.name for dtype in dtypes.ALL]
    if data.dtype.name not in names:
        raise Refused(f"the dtype {data.dtype} is not supported in pi; these are: {', '.join(names)}")
    return dtypes.lookup(data.dtype.name)


def can_cast(from_: DType, to: DType) -> bool:
    """Whether an op in place may store a result of the first dtype in a tensor of the second."""
    return from_.category <= to.category
