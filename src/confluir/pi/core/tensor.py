"""The tensor: a storage, and the view of it that this tensor shows."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from confluir.dtypes import DType
from confluir.formula import row_major_strides
from confluir.ir.tensor import Tensor as Value
from confluir.ir.tensor import TensorType
from confluir.pi.core import aliasing, options
from confluir.pi.core.dry_run import constant
from confluir.pi.core.errors import ArgumentError, OutOfRange, Refused, no_value, require, user_line
from confluir.pi.core.members import Members
from confluir.pi.core.recording import current, has_data, require_open
from confluir.pi.core.sizes import Size
from confluir.pi.core.storage import Storage, Strides, ViewOp, is_dense
from confluir.pi.core.symbolic import is_integer, wrap


class Tensor(Members):
    """Inside a capture an SSA value of the torch dialect, and outside one an array. It always knows its type."""

    __array_priority__ = 1000  # so that NumPy leaves `array * tensor` to us
    __hash__ = object.__hash__

    device = options.device()
    layout = options.layout.strided
    is_cpu, is_cuda, is_sparse, is_nested, is_meta, is_leaf = True, False, False, False, False, True
    requires_grad = False
    grad = grad_fn = None

    _storage: Storage
    _view: ViewOp | None

    def __init__(self, *sizes: Any) -> None:
        """As in PyTorch: float32, from sizes or from nested lists."""
        is_shape = len(sizes) == 1 and isinstance(sizes[0], Size)
        if is_shape or all(map(is_integer, sizes)):
            data = np.zeros(sizes[0] if is_shape else sizes or (0,), np.float32)
        else:
            data = np.array(sizes[0] if len(sizes) == 1 else sizes, np.float32)
        self._storage, self._view = Storage(constant(data), None), None

    @classmethod
    def _of(cls, storage: Storage, view: ViewOp | None = None) -> Self:
        tensor = object.__new__(cls)
        tensor._storage, tensor._view = storage, view
        return tensor

    @classmethod
    def _holding(cls, data: np.ndarray) -> Self:
        """Shares memory with `data`."""
        options.dtype_of(data)
        native = data.astype(data.dtype.newbyteorder("=")) if not data.dtype.isnative else data
        return cls._of(Storage(constant(native), None, is_row_major=data.flags.c_contiguous))

    @property
    def _type(self) -> TensorType:
        whole = self._storage.value
        return self._view.type if self._view else TensorType(whole.shape, whole.dtype)

    @property
    def _strides(self) -> Strides | None:
        if self._view:
            return self._view.strides
        return row_major_strides(self._type.shape) if self._storage.is_row_major else None

    @property
    def _has_data(self) -> bool:
        return has_data(self._storage) and not (self._view and self._view.scope)

    def _array(self, purpose: str) -> np.ndarray:
        require_open(self._storage.scope)
        if not self._has_data:
            raise no_value(purpose)
        self._storage.require_certain()
        if recording := current.get():
            recording.inspected.setdefault(self._storage, user_line())
        value: Value = aliasing.read(None, self._storage, self._view)
        return value.value

    def _element(self, purpose: str) -> Any:
        data = self._array(purpose)
        require(data.size == 1, f"{purpose} needs a tensor of one element, got shape {list(data.shape)}")
        return self.tolist() if data.ndim == 0 else data.astype(self.dtype.wide.numpy).item()

    def _axis(self, dim: Any, extra: int = 0) -> int:
        """`dim` counted from the front, in a tensor with `extra` more dimensions."""
        if not is_integer(dim):
            raise ArgumentError(f"a dimension must be an int, got {dim!r}")
        rank = max(self.ndim + extra, 1)
        if not -rank <= dim < rank:
            raise OutOfRange(f"expected a dimension from {-rank} to {rank - 1} for {self._summary}, got {dim}")
        return int(dim) % rank

    @property
    def _summary(self) -> str:
        return f"{self.dtype}{list(self._type.shape)}"

    @property
    def shape(self) -> Size:
        return Size(map(wrap, self._type.shape))

    @property
    def dtype(self) -> DType:
        return self._type.dtype

    @property
    def ndim(self) -> int:
        return len(self._type.shape)

    @property
    def nbytes(self) -> Any:
        return self.numel() * self.dtype.itemsize

    @property
    def data(self) -> Tensor:
        return Tensor._of(self._storage, self._view)

    @data.setter
    def data(self, other: Tensor) -> None:
        if not isinstance(other, Tensor):
            raise ArgumentError(f"data: expected a pi.Tensor, got {type(other).__name__}")
        recording = current.get()
        if recording and self._storage.serial < recording.first_serial and not other._has_data:
            raise Refused("the data of a tensor from outside the capture cannot be replaced; use copy_")
        self._storage, self._view = other._storage, other._view

    @property
    def T(self) -> Tensor:
        return self.permute(list(reversed(range(self.ndim))))

    @property
    def mT(self) -> Tensor:
        return self.transpose(-2, -1)

    H, mH = T, mT

    def size(self, dim: int | None = None) -> Any:
        if dim is not None and not self.ndim:
            raise OutOfRange(f"a tensor of rank 0 has no dimension {dim}")
        return self.shape if dim is None else self.shape[self._axis(dim)]

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> Any:
        return self.shape.numel()

    ndimension, nelement = dim, numel

    def element_size(self) -> int:
        return self.dtype.itemsize

    def stride(self, dim: int | None = None) -> Any:
        if self._strides is None:
            raise Refused("the strides that PyTorch would give this tensor are not known; call contiguous first")
        strides = tuple(map(wrap, self._strides))
        return strides if dim is None else strides[self._axis(dim)]

    def is_contiguous(self) -> bool:
        """A guess where the layout is not known, which is False except when a capture tries the other answer."""
        if self._strides is None and (recording := current.get()):
            return recording.guesses_contiguous
        return self._is_known_contiguous

    @property
    def _is_known_contiguous(self) -> bool:
        return self._strides is not None and is_dense(self._type.shape, self._strides)

    def numpy(self, *, force: bool = False) -> np.ndarray:
        return self._array("numpy")

    def tolist(self) -> Any:
        return self._array("tolist").astype(self.dtype.wide.numpy).tolist()

    def backward(self, *args: Any, **kwargs: Any) -> None:
        raise Refused("pi computes no gradients")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._array("making a NumPy array"), dtype, copy=copy)

    def __bool__(self) -> bool:
        return bool(self._element("`if`, `while`, `and`, `or` or `not` on a tensor"))

    def __float__(self) -> float:
        return float(self._element("float"))

    def __int__(self) -> int:
        return int(self._element("int"))

    def __index__(self) -> int:
        if self.dtype.is_float or self._type.shape not in ((), (1,)):
            raise ArgumentError(f"only an integer tensor of one element can stand for an int, not {self._summary}")
        return int(self._element("using a tensor as an int"))

    def __len__(self) -> int:
        if not self.ndim:
            raise ArgumentError("a tensor of rank 0 has no length")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Tensor]:
        return iter([self.select(0, row) for row in range(len(self))])

    def __contains__(self, element: Any) -> bool:
        return bool(self.eq(element).any())

    def __repr__(self) -> str:
        if not self._has_data:
            return f"tensor({self._summary})"
        data = aliasing.read(None, self._storage, self._view).value.astype(self.dtype.wide.numpy)
        suffix = "" if self.dtype.name in ("float32", "int64", "bool") else f", dtype={self.dtype}"
        return f"tensor({np.array2string(data, precision=4, separator=', ', prefix='tensor(')}{suffix})"

    def __format__(self, spec: str) -> str:
        return format(self.tolist(), spec) if self._has_data and not self.ndim else format(repr(self), spec)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self)._holding, (self._array("pickling"),), self._attributes()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        if self._has_data:
            # Views of one storage stay views of one storage.
            old = self._storage
            if id(old) not in memo:
                memo[id(old)] = Storage(constant(np.array(old.value.value)), None, is_row_major=old.is_row_major)
            duplicate = self._of(memo[id(old)], self._view)
        else:
            duplicate = self._of(self.clone()._storage)
        vars(duplicate).update(copy.deepcopy(self._attributes(), memo))
        return duplicate

    def _attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_storage", "_view")}
