"""Which storages the trace reads, and which are still waiting for their contents."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from confluir.frontends.lazy import views
from confluir.frontends.lazy.trace import Trace, TraceStep, Value
from confluir.frontends.lazy.views import View


class Pending(NamedTuple):
    """The part of a storage that is out of date, and the value that belongs there."""

    view: View
    value: Value
    is_new: bool  # whether the storage has never held anything


class PendingMemory:
    """A storage that nobody holds any more drops out of `pending`, so its value is never stored."""

    def __init__(self) -> None:
        self.trace = Trace()
        self.pending: WeakKeyDictionary[torch.UntypedStorage, Pending] = WeakKeyDictionary()
        self._inputs: dict[torch.UntypedStorage, dict[View, Value]] = {}

    def involves(self, storage: torch.UntypedStorage) -> bool:
        return storage in self.pending or storage in self._inputs

    def can_follow(self, storage: torch.UntypedStorage, view: View) -> bool:
        """It cannot, if a view is partly out of date, or has another dtype than was written."""
        pending = self.pending.get(storage)
        return pending is None or pending.view.holds(view) or not view.numel

    def read(self, storage: torch.UntypedStorage, view: View) -> Value:
        if not view.numel:
            return self.trace.add(TraceStep((_zeros, view.shape, view.dtype)))
        if (pending := self.pending.get(storage)) is None:
            known = self._inputs.setdefault(storage, {})
            return known.get(view) or known.setdefault(view, self.trace.add_input(storage, view))
        if view == pending.view:
            return pending.value
        return self.trace.add(TraceStep((views.read, *_from_start(pending.view, view)), (pending.value,)))

    def write(self, storage: torch.UntypedStorage, view: View, value: Value) -> None:
        if not view.numel:
            return
        pending = self.pending.get(storage) or Pending(view, value, is_new=False)
        if view != pending.view:
            value = self.trace.add(TraceStep((views.write, *_from_start(pending.view, view)), (pending.value, value)))
        self.pending[storage] = Pending(pending.view, value, pending.is_new)

    def allocate(self, view: View, value: Value) -> torch.Tensor:
        """A real tensor, so that views, autograd and the rest of torch work on it as on any other."""
        if view.numel and (view.offset or not view.is_dense):
            whole = View((view.offset + view.span,), (1,), 0, view.dtype)
            storage = self.allocate(
                whole, self.trace.add(TraceStep((_zeros, whole.shape, whole.dtype)))
            ).untyped_storage()
            self.write(storage, view, value)
            return view.onto(storage)
        tensor = torch.empty_strided(view.shape, view.strides, dtype=view.dtype, device="cpu")
        if view.numel:
            self.pending[tensor.untyped_storage()] = Pending(view, value, is_new=True)
        return tensor


def _from_start(whole: View, part: View) -> tuple[View, View]:
    return whole.moved(-whole.offset), part.moved(-whole.offset * whole.dtype.itemsize // part.dtype.itemsize)


def _zeros(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros(shape, dtype=dtype, device="cpu")
