"""ONNX Runtime's tensors, seen from NumPy without a copy."""

import ctypes
import math
from ctypes import byref
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from confluir.errors import UnsupportedError
from confluir.ort.capi import Api

# The element types that ONNX Runtime stores as compiled code does.
PLAIN_TYPES: dict[int, np.dtype[Any]] = {
    code: onnx.helper.tensor_dtype_to_np_dtype(code)
    for code in map(
        TensorProto.DataType.Value,
        ["BOOL", "FLOAT16", "BFLOAT16", "FLOAT", "DOUBLE"]
        + [f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)],
    )
}
# ONNX Runtime numbers the element types as ONNX does, up to these.
_RENUMBERED = {24: TensorProto.UINT2, 25: TensorProto.INT2, 26: TensorProto.FLOAT8E8M0}
_WRITABLE = 0x200
# A ctypes array would do too, but each new length makes a class that is slow to build and to collect.
_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def onnx_type(code: int) -> int:
    return code if code < 24 else _RENUMBERED.get(code, TensorProto.UNDEFINED)


def type_and_shape(api: Api, value: int) -> tuple[int, tuple[int, ...]]:
    code, sizes, rank = ctypes.c_int(), ctypes.POINTER(ctypes.c_int64)(), ctypes.c_size_t()
    api.check(api.GetTensorElementTypeAndShapeDataReference(value, byref(code), byref(sizes), byref(rank)))
    return onnx_type(code.value), tuple(sizes[: rank.value])


def view(address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    return np.ndarray(shape, dtype, _memory(address, size, _WRITABLE) if size else None)


def borrow(api: Api, value: int) -> np.ndarray:
    """A tensor of a plain type. The array is valid only as long as `value` is."""
    code, shape = type_and_shape(api, value)
    array = view(api.get(api.GetTensorData, value), shape, PLAIN_TYPES[code])
    array.flags.writeable = False
    return array


def to_proto(api: Api, value: int, name: str) -> TensorProto:
    code, shape = type_and_shape(api, value)
    if code in (TensorProto.STRING, TensorProto.UNDEFINED):
        raise UnsupportedError(f"the constant {name!r} does not hold numbers")
    size = api.get(api.GetTensorSizeInBytes, value)
    data = view(api.get(api.GetTensorData, value), (size,), np.dtype(np.uint8))
    return TensorProto(name=name, data_type=code, dims=shape, raw_data=data.tobytes())
