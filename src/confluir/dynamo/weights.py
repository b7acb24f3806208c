"""Notices when a weight no longer holds what was packed from it.

A tensor's version counts the writes that autograd sees, which leaves out those through `.data` and NumPy. For those
the memory is marked copy-on-write: torch lifts the mark before any write, and copies nothing, as nobody shares it.
Memory that torch does not own, such as that of a mapped file, takes no mark, so a sample of that is compared.
"""

import contextlib
import ctypes
import threading
from collections.abc import Sequence
from operator import attrgetter, itemgetter
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from confluir.frontends.torch.nodes import dtype_of
from confluir.frontends.torch.structure import to_numpy

_SAMPLES, _WORD = 32, 8
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_AllMemory: Any = ctypes.c_uint8 * (1 << 57)

# Several watches may share a storage, and must not take a new mark for the one that they made.
_marks: "WeakKeyDictionary[Any, list[int]]" = WeakKeyDictionary()
_lock = threading.Lock()


class Watch:
    """Made right after the weights were read. It keeps none of them alive."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        with _lock:
            self._counters = [_mark(weight) for weight in weights]
        self._has_versions = not any(weight.is_inference() for weight in weights)
        self._state = self._state_of(weights)
        # NumPy pins the size of a storage that it has seen, and an array from before the mark can write past it.
        is_safe = [torch._C._is_cow_tensor(weight) and weight.untyped_storage().resizable() for weight in weights]
        places = [_sampled_words(weight)[: 0 if safe else None] for weight, safe in zip(weights, is_safe, strict=True)]
        self._owners = np.repeat(np.arange(len(places)), list(map(len, places)))
        self._places = np.concatenate([np.empty(0, np.int64), *places])
        self._samples = _words_at(self._places)

    def changed(self, weights: Sequence[torch.Tensor]) -> list[int]:
        """The positions of those that have, among the same tensors as before."""
        if (state := self._state_of(weights)) != self._state:  # the sampled memory may then be gone
            pairs = zip(zip(*state, strict=True), zip(*self._state, strict=True), strict=True)
            return [position for position, (new, old) in enumerate(pairs) if new != old]
        return self._owners[_words_at(self._places) != self._samples].tolist() if len(self._places) else []

    def _state_of(self, weights: Sequence[torch.Tensor]) -> list[list[Any]]:
        """A list for each property, since `map` keeps the loops out of Python."""
        version = attrgetter("_version") if self._has_versions else lambda x: x.is_inference() or x._version
        properties = version, torch.Tensor.const_data_ptr, torch._C._is_cow_tensor
        return [*(list(map(read, weights)) for read in properties), list(map(itemgetter(0), self._counters))]


def read_only(weight: torch.Tensor, order: Sequence[int] | None) -> np.ndarray:
    """Its elements as a row-major array, for as long as it lives. `numpy()` would count as a write."""
    weight = weight.detach().permute(order) if order else weight.detach()
    if not weight.is_contiguous() or not weight.numel() or weight.is_conj() or weight.is_neg():
        return to_numpy(weight.clone(memory_format=torch.contiguous_format))
    memory = (ctypes.c_char * weight.nbytes).from_address(weight.const_data_ptr())
    return np.frombuffer(memory, dtype_of(weight.dtype).numpy).reshape(weight.shape)


def _words_at(places: np.ndarray) -> np.ndarray:
    """One gather for all the weights, from an array that spans the address space from its second word."""
    return np.frombuffer(_AllMemory.from_address(_WORD), np.uint64).take(places)


def _mark(weight: torch.Tensor) -> list[int]:
    """How often its storage has been marked, in a list that later marks update."""
    counter = _marks.setdefault(weight.untyped_storage(), [0])
    if not torch._C._is_cow_tensor(weight):
        with contextlib.suppress(RuntimeError):
            weight.detach()._lazy_clone()
            counter[0] += 1
    return counter


def _sampled_words(weight: torch.Tensor) -> np.ndarray:
    """The places of one element in each of some equal stretches, chosen so as to follow no row or column."""
    size, count = weight.element_size(), weight.numel()
    steps = np.arange(min(count, _SAMPLES))
    elements = steps if count <= _SAMPLES else ((steps + steps * _GOLDEN_RATIO % 1) * count / _SAMPLES).astype(np.int64)
    index = np.unravel_index(elements, tuple(weight.shape) or (1,)) if count else ()
    offsets = sum((position * stride for position, stride in zip(index, weight.stride(), strict=False)), 0 * elements)
    return (weight.const_data_ptr() + size * offsets) // _WORD - 1
