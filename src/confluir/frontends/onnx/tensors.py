"""ONNX's element types, and its stored tensors as arrays."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from confluir import dtypes
from confluir.dtypes import DType
from confluir.errors import CompileError, UnsupportedError
from confluir.frontends.onnx.files import external_bytes

_DTYPES: dict[int, DType] = {helper.np_dtype_to_tensor_dtype(dtype.numpy): dtype for dtype in dtypes.ALL}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_LARGEST_SPARSE = 1 << 31


def is_supported(code: int) -> bool:
    return code in _DTYPES


def type_name(code: int) -> str:
    return TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else f"type {code}"


def dtype_of(code: int) -> DType:
    if code not in _DTYPES:
        raise UnsupportedError(f"tensors of {type_name(code)} are not supported")
    return _DTYPES[code]


def code_of(dtype: DType) -> int:
    return _CODES[dtype]


def to_array(tensor: TensorProto, folders: Sequence[Path] = ()) -> np.ndarray:
    if tensor.data_type not in helper.get_all_tensor_dtypes() or any(size < 0 for size in tensor.dims):
        raise CompileError(f"tensor {tensor.name!r} is damaged: {type_name(tensor.data_type)}{list(tensor.dims)}")
    dtype, shape = helper.tensor_dtype_to_np_dtype(tensor.data_type), tuple(tensor.dims)
    narrow = re.match(r"u?int([24])$|float([46])e", type_name(tensor.data_type))
    size = -(-math.prod(shape) * (int(narrow[1] or narrow[2]) if narrow else 8 * dtype.itemsize) // 8)
    is_external = tensor.data_location == TensorProto.EXTERNAL
    if is_external or tensor.HasField("raw_data"):
        raw = external_bytes(tensor, size, folders) if is_external else np.frombuffer(tensor.raw_data, np.uint8)
        _require_data(tensor, len(raw), size, "bytes")
        if dtype == np.bool_:
            return (raw != 0).reshape(shape)
        if not narrow and dtype.kind != "O":
            return np.asarray(raw).view(dtype).reshape(shape)
        tensor = TensorProto(name=tensor.name, data_type=tensor.data_type, dims=shape, raw_data=raw.tobytes())
    elif dtype.kind != "c":
        field = getattr(tensor, helper.tensor_dtype_to_field(tensor.data_type))
        _require_data(tensor, len(field), size if narrow else math.prod(shape), "values")
    try:
        return numpy_helper.to_array(tensor)
    except ValueError as error:
        raise CompileError(f"tensor {tensor.name!r} is damaged: {error}") from None


def densified(sparse: onnx.SparseTensorProto, folders: Sequence[Path]) -> np.ndarray:
    values, indices = to_array(sparse.values, folders), to_array(sparse.indices, folders)
    if not 0 <= math.prod(sparse.dims) <= _LARGEST_SPARSE:
        raise UnsupportedError(f"the sparse tensor {sparse.values.name!r} has more than {_LARGEST_SPARSE:,} elements")
    try:
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        dense.reshape(-1)[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = (
            values
        )
    except (ValueError, IndexError, TypeError) as error:
        raise CompileError(f"the sparse tensor {sparse.values.name!r} is damaged: {error}") from None
    return dense


def _require_data(tensor: TensorProto, held: int, needed: int, unit: str) -> None:
    if held != needed:
        declared = f"{type_name(tensor.data_type)}{list(tensor.dims)}"
        raise CompileError(
            f"tensor {tensor.name!r} is declared as {declared}, {needed:,} {unit}, but its data has {held:,}"
        )
