"""Follows which tensors and containers a program changes in place, and which of them may be one and the same.

The result of a branch or a loop is a new value to us, but may be an older one at run time: `y = x if c else -x`.
A change to either then leaves the other stale, and a program that goes on to read it is refused. Inputs and
attributes are always read in the end, by the caller, so those are kept up to date where that is possible.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._prims_common import is_contiguous_or_false
from torch._subclasses.fake_tensor import is_fake

from confluir.errors import UnsupportedError
from confluir.frontends.torch.sandbox.isolation import STATE_ADVICE
from confluir.frontends.torchscript.lengths import Lengths
from confluir.frontends.torchscript.values import Box, parts_of

_MUTABLE = torch.Tensor | list | dict


def key_of(value: Any) -> int:
    return value.untyped_storage()._cdata if isinstance(value, torch.Tensor) else id(value)


class AliasTracker:
    def __init__(self, *, is_written: bool) -> None:
        self.is_written = is_written  # whether the program changes anything at all
        self.stale: set[int] = set()
        self._roots: dict[int, tuple[int, Any]] = {}  # the first value seen in each piece of memory, with its age
        self._origins: dict[int, frozenset[int]] = {}
        self._observed: set[int] = set()
        self._twins: dict[int, dict[int, torch.Tensor]] = {}
        self.changed: set[int] = set()
        self.rearranged: set[int] = set()  # whose strides may not be those that TorchScript would give them
        self.lengths = Lengths()
        self._watches: list[tuple[int, dict[int, torch.Tensor]]] = []

    @property
    def now(self) -> int:
        return len(self._roots)

    def see(self, value: Any) -> None:
        for part in parts_of(value) if self.is_written else ():
            if isinstance(part, _MUTABLE):
                self._roots.setdefault(key_of(part), (self.now, part))

    def observe(self, value: Any) -> None:
        """For what outlives the call, and so counts as read at its end."""
        self.see(value)
        self._observed.update(key_of(part) for part in parts_of(value) if isinstance(part, torch.Tensor))

    def root(self, key: int) -> Any:
        return self._roots[key][1]

    def older(self, keys: Iterable[int], time: int) -> frozenset[int]:
        return frozenset(key for key in keys if self._roots[key][0] < time)

    def origins(self, values: Iterable[Any]) -> frozenset[int]:
        """The pieces of memory that any of these may be."""
        values = [value for value in values if isinstance(value, _MUTABLE)] if self.is_written else []
        self.see(tuple(values))
        return frozenset().union(*(self._origins.get(key, [key]) for key in map(key_of, values)))

    def twins(self, values: Sequence[Any]) -> list[int]:
        """The observed tensors that some of these may be, and of which none may be a mere view."""
        candidates = sorted(self.origins(values) & self._observed, key=lambda key: self._roots[key][0])
        return [key for key in candidates if all(self.is_same(value, key) is not None for value in values)]

    def is_same(self, value: Any, key: int) -> Any:
        """A truth, a tensor that holds it, or None if that is not known."""
        if key not in self.origins([value]):
            return False
        own = key_of(value)
        return None if value is not self.root(own) else own == key or self._twins.get(own, {}).get(key)

    def may_be(self, value: Any, origins: frozenset[int], twins: dict[int, torch.Tensor] | None = None) -> Any:
        if origins:
            self._origins[key_of(value)] = origins | self.origins([value])
            self._twins[key_of(value)] = twins or {}
        return value

    def may_be_strided(self, tensor: torch.Tensor) -> bool:
        return key_of(tensor) in self.rearranged or not is_contiguous_or_false(tensor)

    def has_changed(self, value: Any) -> None:
        own = key_of(value)
        for key, is_same in self._twins.get(own, {}).items():
            self.overwrite(key, torch.where(is_same, self.root(own), self.root(key)))

    def will_change(self, value: Any) -> None:
        """For a change that the program makes."""
        if isinstance(value, Box) or (isinstance(value, torch.Tensor) and not is_fake(value)):
            raise UnsupportedError(f"a constant is updated in place, so it is state; {STATE_ADVICE}")
        origins, key = self.origins([value]), key_of(value)
        related = origins.union(other for other, its in self._origins.items() if its & origins)
        self.changed |= origins
        self.stale |= related - {key, *self._twins.get(key, ())}
        if isinstance(value, torch.Tensor):
            self._save(key)

    def overwrite(self, key: int, contents: torch.Tensor) -> None:
        """For a change that brings a tensor up to date with a branch or a loop."""
        self._save(key)
        self.root(key).copy_(contents)

    def require_current(self, value: Any) -> None:
        if self.stale and any(isinstance(part, _MUTABLE) and key_of(part) in self.stale for part in parts_of(value)):
            problem = "a value may have been changed in place under another name, depending on a branch or a loop"
            raise UnsupportedError(f"{problem}; clone it first, or write `x = x + y` for `x += y`")

    @contextmanager
    def watching(self) -> Iterator[dict[int, torch.Tensor]]:
        """Collects the first contents of each tensor that exists by now and is changed in the block."""
        self._watches.append((self.now, {}))
        try:
            yield self._watches[-1][1]
        finally:
            self._watches.pop()

    def _save(self, key: int) -> None:
        age, root = self._roots[key]
        for start, saved in self._watches:
            if age < start and key not in saved:
                saved[key] = root.clone()
