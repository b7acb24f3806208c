"""Notices when a weight no longer holds what was packed from it.

A tensor's version counts the writes that autograd sees, which leaves out those through `.data` and NumPy. For those
the memory is marked copy-on-write: torch lifts the mark before any write, and copies nothing, as nobody shares it.
Memory that torch does not own, such as that of a mapped file, takes no mark, so a sample is compared as well.
"""

import contextlib
import ctypes
import threading
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from confluir.frontends.torch.nodes import dtype_of
from confluir.frontends.torch.structure import to_numpy

_SAMPLES = 64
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
        self._states = self._states_of(weights)
        places = [_sampled_addresses(weight) for weight in weights]
        self._owners = np.repeat(np.arange(len(places)), list(map(len, places)))
        self._places = np.concatenate([np.empty(0, np.int64), *places])
        self._samples = _bytes_at(self._places)

    def changed(self, weights: Sequence[torch.Tensor]) -> list[int]:
        """The positions of those that have, among the same tensors as before."""
        if (states := self._states_of(weights)) != self._states:  # the sampled memory may then be gone
            return [n for n, (new, old) in enumerate(zip(states, self._states, strict=True)) if new != old]
        return self._owners[_bytes_at(self._places) != self._samples].tolist()

    def _states_of(self, weights: Sequence[torch.Tensor]) -> list[tuple[Any, ...]]:
        return [
            (weight.is_inference() or weight._version, weight.const_data_ptr(), torch._C._is_cow_tensor(weight), *count)
            for weight, count in zip(weights, self._counters, strict=True)
        ]


def read_only(weight: torch.Tensor, order: Sequence[int] | None) -> np.ndarray:
    """Its elements as a row-major array, for as long as it lives. `numpy()` would count as a write."""
    weight = weight.detach().permute(order) if order else weight.detach()
    if not weight.is_contiguous() or not weight.numel() or weight.is_conj() or weight.is_neg():
        return to_numpy(weight.clone(memory_format=torch.contiguous_format))
    memory = (ctypes.c_char * weight.nbytes).from_address(weight.const_data_ptr())
    return np.frombuffer(memory, dtype_of(weight.dtype).numpy).reshape(weight.shape)


def _bytes_at(addresses: np.ndarray) -> np.ndarray:
    """One gather for all the weights, from an array that spans the address space."""
    return np.frombuffer(_AllMemory.from_address(1), np.uint8)[addresses - 1]


def _mark(weight: torch.Tensor) -> list[int]:
    """How often its storage has been marked, in a list that later marks update."""
    counter = _marks.setdefault(weight.untyped_storage(), [0])
    if not torch._C._is_cow_tensor(weight):
        with contextlib.suppress(RuntimeError):
            weight.detach()._lazy_clone()
            counter[0] += 1
    return counter


def _sampled_addresses(weight: torch.Tensor) -> np.ndarray:
    """Those of the bytes of one element in each of some equal stretches, at places that follow no row or column."""
    size, count = weight.element_size(), weight.numel()
    steps = np.arange(min(count, _SAMPLES))
    elements = steps if count <= _SAMPLES else ((steps + steps * _GOLDEN_RATIO % 1) * count / _SAMPLES).astype(np.int64)
    index = np.unravel_index(elements, tuple(weight.shape) or (1,)) if count else ()
    offsets = sum((position * stride for position, stride in zip(index, weight.stride(), strict=False)), 0 * elements)
    return (weight.const_data_ptr() + size * offsets[:, None] + np.arange(size)).ravel()
