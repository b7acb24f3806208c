"""Tensors from data, and the patterns that the dialect has no rule for."""

from typing import Any

import numpy as np

from confluir import dtypes
from confluir.pi.core import options
from confluir.pi.core.arguments import describe_type
from confluir.pi.core.errors import ArgumentError, OperandError, Refused
from confluir.pi.core.ops import aten
from confluir.pi.core.overloads import promoted
from confluir.pi.core.symbolic import Scalar, SymInt, is_number
from confluir.pi.core.tensor import Tensor


def from_numpy(ndarray: np.ndarray) -> Tensor:
    """Shares memory with the array."""
    if not isinstance(ndarray, np.ndarray):
        raise ArgumentError(f"from_numpy: expected a NumPy array, got {describe_type(ndarray)}")
    return Tensor._holding(np.asarray(ndarray))


def _leaves(data: Any) -> list[Any]:
    return [leaf for item in data for leaf in _leaves(item)] if isinstance(data, list | tuple | range) else [data]


def _stacked(data: Any, dtype: dtypes.DType) -> Tensor:
    if isinstance(data, list | tuple | range):
        return aten.cat([_stacked(item, dtype).unsqueeze(0) for item in data])
    return data.to(dtype, copy=True) if isinstance(data, Tensor) else aten.full([], data, dtype=dtype)


def tensor(
    data: Any, *, dtype: Any = None, device: Any = None, requires_grad: bool = False, pin_memory: bool = False
) -> Tensor:
    """A copy of a number, of nested lists of numbers, of an array or of a tensor."""
    options.device(device or "cpu")
    leaves = _leaves(data)
    samples = {(type(leaf), getattr(leaf, "dtype", None)): leaf for leaf in leaves}.values()
    if dtype is None:
        dtype = _natural_dtype(list(samples))
    dtype = options.as_dtype(dtype)
    if any(isinstance(x, SymInt | Scalar) or (isinstance(x, Tensor) and not x._has_data) for x in leaves):
        return _stacked(data, dtype)
    try:
        return Tensor._holding(np.array(data, dtype.numpy, order="C"))
    except (ValueError, OverflowError, TypeError) as error:
        raise OperandError(f"cannot make a {dtype} tensor of this data: {error}") from None


def _natural_dtype(samples: list[Any]) -> dtypes.DType:
    dtype = None
    for sample in samples:
        if isinstance(sample, np.ndarray | np.generic):
            own = options.dtype_of(sample)
        elif isinstance(sample, Tensor) or is_number(sample):
            own = promoted(sample)
        elif isinstance(sample, complex):
            raise Refused("complex numbers are not supported")
        else:
            raise ArgumentError(f"a tensor cannot be made of {describe_type(sample)}")
        dtype = dtypes.promote(dtype or own, own)
    return dtype or dtypes.float32


def as_tensor(data: Any, dtype: Any = None, device: Any = None) -> Tensor:
    """Copies only if it has to."""
    if isinstance(data, Tensor | np.ndarray):
        return (data if isinstance(data, Tensor) else from_numpy(data)).to(device, dtype)
    return tensor(data, dtype=dtype, device=device)


def new_tensor(
    self: Tensor, data: Any, *, dtype: Any = None, device: Any = None, requires_grad: bool = False
) -> Tensor:
    return tensor(data, dtype=dtype or self.dtype, device=device)


def _constructed(dtype: dtypes.DType, data: tuple[Any, ...]) -> Tensor:
    """From sizes, or from the elements."""
    is_elements = len(data) == 1 and type(data[0]) in (list, tuple, range, np.ndarray, Tensor)
    return tensor(data[0], dtype=dtype) if is_elements else aten.zeros(*data or [0], dtype=dtype)


class _OfOneDtype(type):
    """Calling such a class makes a tensor of its dtype, and every such tensor is an instance of it."""

    dtype: dtypes.DType

    def __call__(cls, *data: Any) -> Tensor:
        return _constructed(cls.dtype, data)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor) and instance.dtype is cls.dtype


def _typed(name: str, dtype: dtypes.DType) -> Any:
    return _OfOneDtype(f"{name}Tensor", (), {"dtype": dtype})


FloatTensor, DoubleTensor = _typed("Float", dtypes.float32), _typed("Double", dtypes.float64)
LongTensor, IntTensor = _typed("Long", dtypes.int64), _typed("Int", dtypes.int32)
ByteTensor, BoolTensor = _typed("Byte", dtypes.uint8), _typed("Bool", dtypes.bool_)


def new(self: Tensor, *data: Any) -> Tensor:
    return _constructed(self.dtype, data)


def eye(n: Any, m: Any = None, *, dtype: Any = None, **settings: Any) -> Tensor:
    rows, columns = aten.arange(n, **settings), aten.arange(n if m is None else m, **settings)
    return (rows.unsqueeze(1) == columns).to(dtype or dtypes.float32)


def logspace(start: Any, end: Any, steps: Any, base: float = 10.0, *, dtype: Any = None, **settings: Any) -> Tensor:
    return (base ** aten.linspace(start, end, steps, dtype=dtypes.float64, **settings)).to(dtype or dtypes.float32)


def tril_indices(row: int, col: int, offset: int = 0, *, dtype: Any = dtypes.int64, device: Any = None) -> Tensor:
    return tensor(np.stack(np.tril_indices(int(row), int(offset), int(col))), dtype=dtype, device=device)


def triu_indices(row: int, col: int, offset: int = 0, *, dtype: Any = dtypes.int64, device: Any = None) -> Tensor:
    return tensor(np.stack(np.triu_indices(int(row), int(offset), int(col))), dtype=dtype, device=device)


def hann_window(window_length: int, periodic: bool = True, *, dtype: Any = None, device: Any = None) -> Tensor:
    length = int(window_length)
    window = np.hanning(length + periodic)[:length] if length > 1 else np.ones(length)
    return tensor(window, dtype=dtype or dtypes.float32, device=device)
