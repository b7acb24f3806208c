"""Dtypes, devices, copies and fills."""

from collections.abc import Callable
from typing import Any

from confluir import dtypes
from confluir.pi.core import options, overloads
from confluir.pi.core.arguments import requested_dtype, require_tensor
from confluir.pi.core.errors import require
from confluir.pi.core.execution import apply, assign
from confluir.pi.core.ops import aten
from confluir.pi.core.sizes import sym_min
from confluir.pi.core.symbolic import is_number
from confluir.pi.core.tensor import Tensor

_ROW_MAJOR = options.memory_format.contiguous_format


def to(self: Tensor, *args: Any, copy: bool = False, **settings: Any) -> Tensor:
    dtype = requested_dtype(*args, **settings)
    if dtype not in (None, self.dtype):
        return apply("to.dtype", self, dtype)
    return self.clone() if copy or [flag for flag in args if isinstance(flag, bool)][1:] == [True] else self


def type_as(self: Tensor, other: Tensor) -> Tensor:
    return to(self, require_tensor(other, "other").dtype)


def _converter(dtype: dtypes.DType) -> Callable[..., Tensor]:
    return lambda self, memory_format=None: to(self, dtype)


_NAMES = {"float": "float32", "double": "float64", "half": "float16", "bfloat16": "bfloat16", "bool": "bool"}
_NAMES |= {"long": "int64", "int": "int32", "short": "int16", "char": "int8", "byte": "uint8"}
CONVERTERS = {name: _converter(dtypes.lookup(dtype)) for name, dtype in _NAMES.items()}
CONVERTERS["type"] = lambda self, dtype, non_blocking=False: to(self, options.as_dtype(getattr(dtype, "dtype", dtype)))


def cpu(self: Tensor) -> Tensor:
    return self


def cuda(self: Tensor, device: Any = None) -> Tensor:
    return to(self, "cuda")


def item(self: Tensor) -> Any:
    return overloads.item(self)


def is_floating_point(input: Tensor) -> bool:
    return input.dtype.is_float


def is_complex(input: Tensor) -> bool:
    return False


def detach(input: Tensor) -> Tensor:
    return require_tensor(input).data


def detach_(input: Tensor) -> Tensor:
    return input


def requires_grad_(self: Tensor, requires_grad: bool = True) -> Tensor:
    self.requires_grad = requires_grad
    return self


def contiguous(self: Tensor, memory_format: options.memory_format = _ROW_MAJOR) -> Tensor:
    if memory_format is _ROW_MAJOR and self._is_known_contiguous:
        return self
    copy = apply("contiguous", self, 0)
    if self._strides is None or memory_format is not _ROW_MAJOR:
        copy._storage.may_share_with(self._storage)
        copy._storage.is_row_major = memory_format is _ROW_MAJOR
    return copy


def copy_(self: Tensor, src: Any, non_blocking: bool = False) -> Tensor:
    if is_number(src):
        return fill_(self, src)
    require(require_tensor(src, "src").ndim <= self.ndim, f"cannot copy {src._summary} into {self._summary}")
    return assign(self, src.to(self.dtype).expand(self.shape) if src._type != self._type else src)


def fill_(self: Tensor, value: Any) -> Tensor:
    return assign(self, aten.fill(self, value))


def zero_(self: Tensor) -> Tensor:
    return fill_(self, 0)


def fill_diagonal_(self: Tensor, fill_value: Any) -> Tensor:
    steps = aten.arange(sym_min(*self.shape[:2]))
    self[(steps,) * self.ndim] = fill_value
    return self


def is_tensor(obj: object) -> bool:
    return isinstance(obj, Tensor)


def numel(input: Tensor) -> Any:
    return require_tensor(input).numel()
