"""The form that a value has on every way out of a branch or every step of a loop: which of its parts vary.

A form packs a value into the tensors that cross the region's boundary, and unpacks those into a value again.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from confluir.errors import UnsupportedError
from confluir.frontends.torchscript import markers, rows
from confluir.frontends.torchscript.memory import AliasTracker, key_of
from confluir.frontends.torchscript.values import (
    UNINITIALIZED,
    Box,
    Maybe,
    Rows,
    boxed,
    item,
    rows_of,
    settled,
)


class Mismatch(UnsupportedError):
    """No one form fits."""


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A value as it was at one time."""

    value: Any
    contents: Any = None  # a tensor or rows as they were, or the samples of a container's parts by key


NOTHING = Snapshot(UNINITIALIZED)


def sample(value: Any, snapshot: Callable[[torch.Tensor], torch.Tensor]) -> Snapshot:
    if isinstance(value, torch.Tensor | Box):
        return Snapshot(value, snapshot(value.tensor() if isinstance(value, Box) else value))
    if (held := rows_of(value)) is not None:
        return Snapshot(value, replace(held, buffer=snapshot(held.buffer)))
    if isinstance(value, Maybe):
        return Snapshot(value, {0: Snapshot(value.is_present), 1: sample(value.value, snapshot)})
    if isinstance(value, list | tuple | dict):
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        return Snapshot(value, {key: sample(part, snapshot) for key, part in parts})
    return Snapshot(value)


class Form:
    origins: frozenset[int] = frozenset()

    def pack(self, sample: Snapshot) -> list[torch.Tensor]:
        return []

    def unpack(self, tensors: Iterator[torch.Tensor], memory: AliasTracker) -> Any:
        raise NotImplementedError

    def leaves(self) -> list["Form"]:
        return [self]

    def outline(self) -> Any:
        """Equal for two forms of one value if the same parts vary."""
        return type(self)

    def end_loop(self, first: Snapshot, last: Snapshot, steps: Any, *, takes_all: bool) -> None:
        """Turn from what a step is given to what the loop gives, after at most `steps` steps."""


@dataclass
class Fixed(Form):
    value: Any

    def unpack(self, tensors: Iterator[torch.Tensor], memory: AliasTracker) -> Any:
        return self.value


@dataclass
class AnyNumber(Form):
    dtype: torch.dtype

    def pack(self, sample: Snapshot) -> list[torch.Tensor]:
        return [boxed(0 if sample.value is UNINITIALIZED else sample.value, self.dtype)]

    def unpack(self, tensors: Iterator[torch.Tensor], memory: AliasTracker) -> Any:
        return item(next(tensors))


@dataclass
class AnyTensor(Form):
    """`twins` are the inputs and attributes that it may be. A flag for each goes along, to repeat updates on them."""

    likes: Sequence[torch.Tensor]
    is_strided: bool
    memory: AliasTracker
    twins: Sequence[int]
    origins: frozenset[int]

    def pack(self, sample: Snapshot) -> list[torch.Tensor]:
        flags = [self.memory.is_same(sample.value, twin) for twin in self.twins]
        return [_contents(sample, self.likes[0]), *(boxed(flag) if isinstance(flag, bool) else flag for flag in flags)]

    def unpack(self, tensors: Iterator[torch.Tensor], memory: AliasTracker) -> Any:
        tensor = memory.may_be(next(tensors), self.origins, {twin: next(tensors) for twin in self.twins})
        if self.is_strided:
            memory.rearranged.add(key_of(tensor))
        for dim, size in enumerate(tensor.shape):
            if not statically_known_true(size == self.likes[0].shape[dim]):
                memory.lengths.may_be(size, [like.shape[dim] for like in self.likes])
        return tensor

    def outline(self) -> Any:
        return list(self.twins), self.is_strided


@dataclass
class Growing(Form):
    """A tensor that each step of a loop makes longer by up to `growth`. It travels padded to its greatest length."""

    first: torch.Tensor
    dim: int
    growth: int
    steps: Any
    memory: AliasTracker
    origins: frozenset[int]
    length: Any = None  # what is known of it, in place of the number that was packed
    given: Any = field(default=None, init=False)

    def pack(self, sample: Snapshot) -> list[torch.Tensor]:
        tensor, capacity = _contents(sample, self.first), self.first.shape[self.dim] + self.growth * self.steps
        return [rows.grown(tensor, capacity, self.dim), boxed(tensor.shape[self.dim])]

    def unpack(self, tensors: Iterator[torch.Tensor], memory: AliasTracker) -> Any:
        padded, start = next(tensors), settled(self.first.shape[self.dim])
        self.given = markers.bound(next(tensors), start if isinstance(start, int) else 0, padded.shape[self.dim]).item()
        memory.lengths.may_be(self.given, [self.first.shape[self.dim]])
        length = self.given if self.length is None else self.length
        torch._check(length >= self.first.shape[self.dim])
        tensor = rows.leading(padded, length, self.dim).clone(memory_format=torch.contiguous_format)
        return memory.may_be(tensor, self.origins)

    def outline(self) -> Any:
        return self.dim, self.growth, str(self.steps)

    def end_loop(self, first: Snapshot, last: Snapshot, steps: Any, *, takes_all: bool) -> None:
        added = self.memory.lengths.differences(_contents(last, self.first).shape[self.dim], self.given)
        if not added or min(added) < 0 or max(added) > self.growth:
            raise Mismatch("a tensor changes its shape, other than by growing a fixed amount at each step")
        if takes_all and added == {self.growth}:
            self.length = self.first.shape[self.dim] + self.growth * steps


def _contents(sample: Snapshot, like: torch.Tensor) -> torch.Tensor:
    return torch.zeros(like.shape, dtype=like.dtype) if sample.value is UNINITIALIZED else sample.contents


@dataclass
class Composite(Form):
    parts: dict[Any, Form]
    kind: type
    origins: frozenset[int]

    def pack(self, sample: Snapshot) -> list[torch.Tensor]:
        return [tensor for key, part in self.parts.items() for tensor in part.pack(self.part(sample, key))]

    def part(self, sample: Snapshot, key: Any) -> Snapshot:
        return (as_optional(sample) if self.kind is Maybe else sample.contents or {}).get(key, NOTHING)

    def unpack(self, tensors: Iterator[torch.Tensor], memory: AliasTracker) -> Any:
        parts = {key: part.unpack(tensors, memory) for key, part in self.parts.items()}
        if self.kind is Maybe:
            return Maybe(*parts.values())
        return memory.may_be(self.kind(parts if issubclass(self.kind, dict) else parts.values()), self.origins)

    def end_loop(self, first: Snapshot, last: Snapshot, steps: Any, *, takes_all: bool) -> None:
        for key, part in self.parts.items():
            part.end_loop(self.part(first, key), self.part(last, key), steps, takes_all=takes_all)

    def leaves(self) -> list[Form]:
        return [self, *(leaf for part in self.parts.values() for leaf in part.leaves())]


@dataclass
class AnyRows(Form):
    """`room` describes the buffer. In a loop, each step may add `growth` rows."""

    room: Rows
    list_origins: frozenset[int]
    origins: frozenset[int]
    growth: Any = 0
    count: Any = None  # what is known of it, in place of the number that was packed
    given: Rows | None = field(default=None, init=False)

    def pack(self, sample: Snapshot) -> list[torch.Tensor]:
        held = as_rows(sample, self.room.buffer)
        return [rows.grown(held.buffer, self.room.buffer.shape[0]), boxed(held.count)]

    def unpack(self, tensors: Iterator[torch.Tensor], memory: AliasTracker) -> Any:
        buffer = memory.may_be(next(tensors), self.origins)
        count = markers.bound(next(tensors), 0, buffer.shape[0]).item()
        self.given = replace(self.room, buffer=buffer, count=count if self.count is None else self.count)
        return memory.may_be([self.given], self.list_origins)

    def outline(self) -> Any:
        return str(self.growth), str(self.room.buffer.shape[0])

    def end_loop(self, first: Snapshot, last: Snapshot, steps: Any, *, takes_all: bool) -> None:
        assert self.given is not None
        added = as_rows(last, self.room.buffer).count - self.given.count
        if takes_all and statically_known_true(added == self.growth):
            self.count = as_rows(first, self.room.buffer).count + self.growth * steps
        self.room = replace(self.room, bound=self.room.bound + self.growth * steps, spare=0)


def as_rows(sample: Snapshot, like: torch.Tensor) -> Rows:
    if isinstance(sample.contents, Rows):
        return sample.contents
    parts = (sample.contents or {}).values()
    tensors = [boxed(part.value) if part.contents is None else part.contents for part in parts]
    buffer = torch.stack(tensors) if tensors else torch.zeros([0, *like.shape[1:]], dtype=like.dtype)
    return Rows(buffer, len(tensors), len(tensors))


def as_optional(sample: Snapshot) -> dict[Any, Snapshot]:
    if isinstance(sample.value, Maybe):
        return sample.contents
    if sample.value is UNINITIALIZED:
        return {}
    return {0: Snapshot(False)} if sample.value is None else {0: Snapshot(True), 1: sample}
