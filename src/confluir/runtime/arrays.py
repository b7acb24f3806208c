"""The caller's tensors, from NumPy or from torch. Only a caller who has torch can hand us one of its tensors."""

import ctypes
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np

from confluir.dtypes import DType
from confluir.errors import InputError
from confluir.runtime.memory import LARGE_RESULT, prefer_huge_pages
from confluir.runtime.signature import Spec


class NumpyArrays:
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

    def empty(self, shape: Sequence[int], dtype: DType) -> Any:
        try:
            return np.empty(shape, dtype.numpy)
        except ValueError as error:  # a size past the address space
            raise MemoryError(f"cannot allocate a {dtype} result of shape {list(shape)}") from error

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


class TorchArrays:
    @property
    def torch(self) -> Any:
        return sys.modules.get("torch") or import_module("torch")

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

    def empty(self, shape: Sequence[int], dtype: DType) -> Any:
        try:
            result = self.torch.empty(shape, dtype=getattr(self.torch, dtype.name), device="cpu")
        except (RuntimeError, TypeError) as error:  # the second for a size of more than 63 bits
            raise MemoryError(f"cannot allocate a {dtype} result of shape {list(shape)}") from error
        if result.nbytes >= LARGE_RESULT:
            prefer_huge_pages(self.address(result), result.nbytes)
        return result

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
    if isinstance(value, np.ndarray | np.generic):
        return NUMPY
    if isinstance(value, getattr(sys.modules.get("confluir.pi"), "Tensor", ())):
        return PI
    expected = f"a {spec.dtype} tensor of shape {list(spec.shape)}"
    raise InputError(f"input {spec.name!r}: expected {expected}, got {type(value).__name__}")
