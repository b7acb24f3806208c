"""Constants, casts, and tensors made from shapes."""

import math
from typing import Any

import numpy as np

from confluir import dtypes
from confluir.errors import UnsupportedError
from confluir.formula import Formula, Size, ceildiv, maximum
from confluir.frontends.onnx import known
from confluir.frontends.onnx.builder import tensor
from confluir.frontends.onnx.registry import converts
from confluir.frontends.onnx.small_types import SMALL_TYPES, Encoded, decoded, encoded, type_code
from confluir.frontends.onnx.tensors import dtype_of
from confluir.ir import control, ops
from confluir.ir.tensor import Tensor, as_tensor, emit

converts("Identity", "MemcpyFromHost", "MemcpyToHost", raw=True)(lambda x: x)


@converts("Constant")
def constant(
    *,
    value: np.ndarray | None = None,
    sparse_value: np.ndarray | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> np.ndarray:
    floats = [np.array(given, np.float32) for given in (value_float, value_floats) if given is not None]
    integers = [np.array(given, np.int64) for given in (value_int, value_ints) if given is not None]
    (only,) = [array for array in (value, sparse_value, *floats, *integers) if array is not None]
    return only


def _of_sizes(sizes: tuple[Size, ...]) -> Tensor:
    if not any(isinstance(size, Formula) for size in sizes):
        return tensor(np.array(sizes, np.int64))
    return ops.cat([ops.full([1], size, dtypes.int64) for size in sizes], 0)


converts("Shape", raw=True)(lambda x, *, start=0, end=None: _of_sizes(x.shape[start:end]))
converts("Size", raw=True)(lambda x: as_tensor(math.prod(x.shape), dtypes.int64))


@converts("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: np.ndarray | None = None) -> Tensor:
    return tensor(np.zeros((), np.float32) if value is None else value.reshape(())).expand(known.sizes(shape))


@converts("EyeLike")
def eye_like(x: Tensor, *, k: int, dtype: int | None = None) -> Tensor:
    return (ops.positions(x, 1) == ops.positions(x, 0) + k).to(x.dtype if dtype is None else dtype_of(dtype))


@converts("Range")
def range_(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    result = start.dtype
    wide = dtype_of(stash_type) if result.wide is not result else result
    first, last, step = (x.reshape([]).to(wide) for x in (start, limit, delta))
    count = _range_length(first, last, step)
    if not result.is_float and not any(isinstance(x, Tensor) for x in (*known.entries(first), *known.entries(step))):
        return (ops.arange(count) * known.formulas(step)[0] + known.formulas(first)[0]).to(result)
    return (ops.arange(count).to(wide) * step + first).to(result)


def _range_length(first: Tensor, last: Tensor, step: Tensor) -> Size:
    start, limit, delta = map(known.peek, (first, last, step))
    if delta == 0:
        raise ValueError("its step is 0")
    if first.dtype.is_float and start is not None and limit is not None and delta is not None:
        return max(math.ceil((float(limit) - float(start)) / float(delta)), 0)
    is_whole = all(value is None or value % 1 == 0 for value in (start, limit, delta))
    bounds: list[Any] = [known.entries(x)[0] for x in (first, last)]
    if is_whole and delta is not None and not any(isinstance(bound, Tensor) for bound in bounds):
        return maximum(ceildiv((bounds[1] - bounds[0]) * int(np.sign(delta)), abs(int(delta))), 0)
    control.check(step != 0, "the step of a range is 0")
    if first.dtype.is_float:
        count = emit("ceil", (last.to(dtypes.float64) - first.to(dtypes.float64)) / step.to(dtypes.float64))
    else:
        count = -((first.to(dtypes.int64) - last.to(dtypes.int64)) // step.to(dtypes.int64))
    return control.measure(ops.maximum(count.to(dtypes.int64), 0), 0)


@converts("Cast", small=True)
def cast(x: Tensor | Encoded, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor | Encoded:
    if to in SMALL_TYPES:
        return encoded(decoded(x), SMALL_TYPES[to], bool(saturate), round_mode)
    return decoded(x).to(dtype_of(to))


@converts("CastLike", small=True)
def cast_like(x: Any, like: Tensor | Encoded, *, saturate: int = 1, round_mode: str = "up") -> Tensor | Encoded:
    return cast(x, to=type_code(like), saturate=saturate, round_mode=round_mode)


@converts("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = dtype_of(to)
    source = x.to(dtypes.uint8) if x.dtype is dtypes.bool_ else x
    if dtype is dtypes.bool_ and source.dtype.bits == 8:
        return source.to(dtype)
    if dtype.bits != source.dtype.bits:
        raise UnsupportedError(f"{x.dtype} and {dtype} differ in size")
    return emit("view.dtype", source, dtype)
