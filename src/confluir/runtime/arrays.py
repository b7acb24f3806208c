"""The caller's tensors, from NumPy or from torch. Only a caller who has torch can hand us one of its tensors."""

import ctypes
import sys
from collections.abc import Sequence
from functools import cached_property
from importlib import import_module
from typing import Any

import numpy as np

from confluir import dtypes
from confluir.dtypes import DType
from confluir.errors import InputError
from confluir.runtime.memory import LARGE_RESULT, prefer_huge_pages
from confluir.runtime.signature import Spec

_NUMPY_CLASSES = (np.ndarray, np.generic)
_MAX_SAMPLES, _MAX_SAMPLE_BYTES = 512, 4096


class NumpyArrays:
    def address_if_usable(self, value: Any, dtype: DType) -> int:
        """Zero for a value that needs `accept`, to be copied or refused."""
        if type(value) is not np.ndarray or value.dtype is not dtype.numpy:
            return 0
        flags = value.flags
        return self.address(value) if flags.c_contiguous and flags.aligned else 0

    def accept(self, value: Any, spec: Spec) -> Any:
        """`value` as a dense array, after checking all but its shape."""
        if value.dtype != spec.dtype.numpy:
            raise InputError(f"input {spec.name!r}: expected dtype {spec.dtype}, got {value.dtype}")
        if type(value) is np.ndarray and value.flags.c_contiguous and value.flags.aligned:
            return value
        return np.array(value, order="C")

    def address(self, array: Any) -> int:
        try:
            return ctypes.addressof(ctypes.c_char.from_buffer(array))  # several times faster
        except (TypeError, ValueError, BufferError):  # it is read-only, strided or empty, or has an unusual dtype
            return array.ctypes.data

    def allocate(self, shape: Sequence[int], dtype: DType, _number: int = 0) -> tuple[Any, int]:
        """A dense array, and its address. It fits `entry_point.Allocate`."""
        try:
            result = np.empty(shape, dtype.numpy)
        except ValueError as error:  # a size past the address space
            raise MemoryError(f"cannot allocate a {dtype} result of shape {list(shape)}") from error
        return result, self.address(result)

    def is_writable(self, value: Any) -> bool:
        if not isinstance(value, np.ndarray) or not value.flags.writeable:
            return False
        return value.flags.c_contiguous or not _overlaps_itself(value.shape, value.strides)

    def overwrite(self, destination: Any, source: Any) -> None:
        destination[...] = source

    def footprint(self, value: Any) -> np.ndarray:
        """An array that lies where `value` does."""
        return np.asarray(value)


class PiArrays(NumpyArrays):
    """Outside a capture pi's tensors hold NumPy arrays, and the results are those too."""

    def accept(self, value: Any, spec: Spec) -> Any:
        return super().accept(value.numpy(), spec)

    def is_writable(self, value: Any) -> bool:
        return super().is_writable(value.numpy())

    def overwrite(self, destination: Any, source: Any) -> None:
        super().overwrite(destination.numpy(), source)


class _Torch:
    """What every call needs of torch, looked up once."""

    def __init__(self) -> None:
        self.module = torch = import_module("torch")
        self.plain_classes, self.empty_like = (torch.Tensor, torch.nn.Parameter), torch.empty_like
        self.dtypes = {dtype: getattr(torch, dtype.name) for dtype in dtypes.ALL + dtypes.COMPLEX}
        self.samples: dict[tuple[Sequence[int], DType], Any] = {}  # `empty_like` takes half the time of `empty`


class TorchArrays:
    @cached_property
    def _loaded(self) -> _Torch:
        return _Torch()

    @property
    def torch(self) -> Any:
        return self._loaded.module

    def address_if_usable(self, value: Any, dtype: DType) -> int:
        torch = self._loaded
        if type(value) not in torch.plain_classes or value.dtype is not torch.dtypes[dtype]:
            return 0
        try:
            if not value.is_cpu or value.is_nested or not value.is_contiguous() or value.is_neg():
                return 0
            address = value.data_ptr()
        except RuntimeError:  # it is sparse, or has no plain memory
            return 0
        return 0 if address % dtype.itemsize or (dtype.kind == "complex" and value.is_conj()) else address

    def check(self, value: Any, spec: Spec) -> None:
        torch = self.torch
        if not value.is_cpu:
            raise InputError(f"input {spec.name!r}: expected device cpu, got {value.device}")
        if value.dtype is not getattr(torch, spec.dtype.name):
            came = str(value.dtype).removeprefix("torch.")
            raise InputError(f"input {spec.name!r}: expected dtype {spec.dtype}, got {came}")
        if value.layout is not torch.strided or value.is_nested:
            came = "a nested tensor" if value.is_nested else value.layout
            raise InputError(f"input {spec.name!r}: expected a dense tensor, got {came}")

    def accept(self, value: Any, spec: Spec) -> Any:
        self.check(value, spec)
        try:
            dense = (value.resolve_conj().resolve_neg() if value.is_conj() or value.is_neg() else value).contiguous()
        except RuntimeError as error:
            if "allocate" not in str(error) and "overflow" not in str(error):
                raise
            raise MemoryError(f"cannot allocate a dense copy of input {spec.name!r} {list(value.shape)}") from error
        address = self.address(dense)
        if address == 0 and dense.numel():
            raise InputError(f"input {spec.name!r}: expected a tensor with data, got a {type(value).__name__} without")
        return dense.clone() if address % dense.element_size() else dense

    def address(self, array: Any) -> int:
        try:
            return array.data_ptr()
        except RuntimeError:  # fake tensors and wrappers have no storage
            return 0

    def allocate(self, shape: Sequence[int], dtype: DType, _number: int = 0) -> tuple[Any, int]:
        torch = self._loaded
        if (sample := torch.samples.get((shape, dtype))) is not None:
            result = torch.empty_like(sample)
            return result, result.data_ptr()
        try:
            result = torch.module.empty(size=shape, dtype=torch.dtypes[dtype], device="cpu")
        except RuntimeError as error:
            raise MemoryError(f"cannot allocate a {dtype} result of shape {list(shape)}") from error
        address = result.data_ptr()
        if result.nbytes >= LARGE_RESULT:
            prefer_huge_pages(address, result.nbytes)
        elif result.nbytes <= _MAX_SAMPLE_BYTES and len(torch.samples) < _MAX_SAMPLES:
            torch.samples[shape, dtype] = torch.empty_like(result)
        return result, address

    def is_writable(self, value: Any) -> bool:
        return value.is_contiguous() or not _overlaps_itself(value.shape, value.stride())

    def overwrite(self, destination: Any, source: Any) -> None:
        if source is destination:  # native code has written it, which autograd has yet to learn
            return self.torch.autograd.graph.increment_version(destination)
        with self.torch.inference_mode(destination.is_inference()):
            destination.detach().copy_(source)

    def footprint(self, value: Any) -> np.ndarray:
        if value.is_complex():
            return (value.conj() if value.is_conj() else value).detach().numpy()
        same_width = getattr(self.torch, f"int{8 * value.element_size()}")
        return value.detach().resolve_neg().view(same_width).numpy()


def _overlaps_itself(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether two elements lie in one place, as in an expanded tensor or in sliding windows."""
    moving = sorted((abs(stride), size) for size, stride in zip(shape, strides, strict=True) if size != 1)
    span = 0
    for stride, size in moving:
        if stride == 0:
            return True
        if stride <= span:  # the dimensions interleave, and may yet miss each other
            places = sum(np.ix_(*(np.arange(count) * step for step, count in moving)))
            return np.unique(places).size < np.size(places)
        span += stride * (size - 1)
    return False


Arrays = NumpyArrays | TorchArrays
NUMPY, PI, TORCH = NumpyArrays(), PiArrays(), TorchArrays()


def framework_of(value: Any, spec: Spec) -> Arrays:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return TORCH
    if isinstance(value, _NUMPY_CLASSES):
        return NUMPY
    if isinstance(value, getattr(sys.modules.get("confluir.pi"), "Tensor", ())):
        return PI
    expected = f"a {spec.dtype} tensor of shape {list(spec.shape)}"
    raise InputError(f"input {spec.name!r}: expected {expected}, got {type(value).__name__}")
