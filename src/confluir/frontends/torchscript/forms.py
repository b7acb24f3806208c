"""The form that a value has on every way out of a branch or every step of a loop: which of its parts vary.

A form packs a value into the tensors that cross the region's boundary, and unpacks those into a value again.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from confluir.errors import UnsupportedError
from confluir.frontends.torchscript import rows
from confluir.frontends.torchscript.memory import Memory
from confluir.frontends.torchscript.values import (
    UNINITIALIZED,
    Box,
    Maybe,
    Rows,
    boxed,
    item,
    number_type,
    rows_of,
)


class Mismatch(UnsupportedError):
    """No one form fits."""


@dataclass(frozen=True, eq=False)
class Sample:
    """A value as it was at one time."""

    value: Any
    contents: Any = None  # a tensor or rows as they were, or the samples of a container's parts by key


NOTHING = Sample(UNINITIALIZED)


def sample(value: Any, snapshot: Callable[[torch.Tensor], torch.Tensor]) -> Sample:
    if isinstance(value, torch.Tensor | Box):
        return Sample(value, snapshot(value.tensor() if isinstance(value, Box) else value))
    if (held := rows_of(value)) is not None:
        return Sample(value, replace(held, buffer=snapshot(held.buffer)))
    if isinstance(value, Maybe):
        return Sample(value, {0: Sample(value.is_present), 1: sample(value.value, snapshot)})
    if isinstance(value, list | tuple | dict):
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        return Sample(value, {key: sample(part, snapshot) for key, part in parts})
    return Sample(value)


class Form:
    origins: frozenset[int] = frozenset()

    def pack(self, sample: Sample) -> list[torch.Tensor]:
        return []

    def unpack(self, tensors: Iterator[torch.Tensor], memory: Memory) -> Any:
        raise NotImplementedError

    def leaves(self) -> list["Form"]:
        return [self]

    def outline(self) -> Any:
        """Equal for two forms of one value if the same parts vary."""
        return type(self)


@dataclass
class Fixed(Form):
    value: Any

    def unpack(self, tensors: Iterator[torch.Tensor], memory: Memory) -> Any:
        return self.value


@dataclass
class AnyNumber(Form):
    dtype: torch.dtype

    def pack(self, sample: Sample) -> list[torch.Tensor]:
        return [boxed(0 if sample.value is UNINITIALIZED else sample.value, self.dtype)]

    def unpack(self, tensors: Iterator[torch.Tensor], memory: Memory) -> Any:
        return item(next(tensors))


@dataclass
class AnyTensor(Form):
    like: torch.Tensor
    origins: frozenset[int]

    def pack(self, sample: Sample) -> list[torch.Tensor]:
        is_missing = sample.value is UNINITIALIZED
        return [torch.zeros(self.like.shape, dtype=self.like.dtype) if is_missing else sample.contents]

    def unpack(self, tensors: Iterator[torch.Tensor], memory: Memory) -> Any:
        return memory.may_be(next(tensors), self.origins)


@dataclass
class Composite(Form):
    parts: dict[Any, Form]
    kind: type
    origins: frozenset[int]

    def pack(self, sample: Sample) -> list[torch.Tensor]:
        return [tensor for key, part in self.parts.items() for tensor in part.pack(self.part(sample, key))]

    def part(self, sample: Sample, key: Any) -> Sample:
        return (_optional(sample) if self.kind is Maybe else sample.contents or {}).get(key, NOTHING)

    def unpack(self, tensors: Iterator[torch.Tensor], memory: Memory) -> Any:
        parts = {key: part.unpack(tensors, memory) for key, part in self.parts.items()}
        if self.kind is Maybe:
            return Maybe(*parts.values())
        return memory.may_be(self.kind(parts if issubclass(self.kind, dict) else parts.values()), self.origins)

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

    def pack(self, sample: Sample) -> list[torch.Tensor]:
        held = _as_rows(sample, self.room.buffer)
        return [rows.grown(held.buffer, self.room.buffer.shape[0]), boxed(held.count)]

    def unpack(self, tensors: Iterator[torch.Tensor], memory: Memory) -> Any:
        buffer, count = memory.may_be(next(tensors), self.origins), item(next(tensors))
        self.given = replace(self.room, buffer=buffer, count=count if self.count is None else self.count)
        return memory.may_be([self.given], self.list_origins)

    def outline(self) -> Any:
        return str(self.growth)

    def after_loop(self, last: Sample, steps: Any, *, takes_all: bool, first: Sample) -> None:
        assert self.given is not None
        added = _as_rows(last, self.room.buffer).count - self.given.count
        if takes_all and statically_known_true(added == self.growth):
            self.count = _as_rows(first, self.room.buffer).count + self.growth * steps
        self.room = replace(self.room, bound=self.room.bound + self.growth * steps, spare=0)


def form_of(samples: Sequence[Sample], memory: Memory, *, in_loop: bool = False, steps: Any = None) -> Form:
    """In a loop the first sample is the one that it starts with, and `steps` the most that it takes, if known."""
    known = [each for each in samples if each.value is not UNINITIALIZED]
    if not known:
        return Fixed(UNINITIALIZED)
    values = [each.value for each in known]
    is_plain = values[0] is None or isinstance(values[0], str | int | float)
    if all(_same(value, values[0]) for value in values) and (is_plain or len(known) == len(samples)):
        return Fixed(values[0])

    def composite(kind: type, contents: Sequence[dict[Any, Sample]], keys: Any) -> Form:
        columns = {key: [each.get(key, NOTHING) for each in contents] for key in keys}
        parts = {key: form_of(column, memory, in_loop=in_loop, steps=steps) for key, column in columns.items()}
        return Composite(parts, kind, memory.origins(values))

    if any(value is None or isinstance(value, Maybe) for value in values):
        return composite(Maybe, list(map(_optional, samples)), (0, 1))
    if all(isinstance(each.contents, torch.Tensor) for each in known):
        _require_alike([each.contents for each in known], same_sizes=in_loop)
        return AnyTensor(known[0].contents, memory.origins(values))
    if len(types := set(map(number_type, values))) == 1 and (dtype := types.pop()) is not None:
        return AnyNumber(dtype)
    if len(set(map(type, values))) == 1 and known[0].contents is not None:
        keys = [list(each.contents) if isinstance(each.contents, dict) else None for each in known]
        if None not in keys and all(each == keys[0] for each in keys):
            return composite(type(values[0]), [each.contents or {} for each in samples], keys[0])
        if isinstance(values[0], list):
            return _rows_form(samples, memory, in_loop, steps)
    other = next((each for each in known if _describe(each) != _describe(known[0])), known[-1])
    raise Mismatch(f"a value may be {_describe(known[0])} or {_describe(other)}")


def _rows_form(samples: Sequence[Sample], memory: Memory, in_loop: bool, steps: Any) -> Form:
    parts = [part for each in samples if isinstance(each.contents, dict) for part in each.contents.values()]
    buffers = [each.contents.buffer for each in samples if isinstance(each.contents, Rows)]
    if not all(isinstance(part.contents, torch.Tensor) for part in parts):
        raise Mismatch("a list of something other than tensors changes its length")
    likes = buffers + [part.contents.unsqueeze(0) for part in parts]
    _require_alike([like.new_empty(like.shape[1:]) for like in likes], same_sizes=True)
    held = [_as_rows(each, likes[0]) for each in samples]
    origins = memory.origins(x.value for x in samples), memory.origins([*buffers, *(part.value for part in parts)])
    bound = rows.largest(each.bound for each in held)
    if not in_loop:
        size = rows.largest(each.buffer.shape[0] for each in held)
        spare = rows.smallest(each.spare + size - each.buffer.shape[0] for each in held)
        return AnyRows(Rows(rows.grown(held[0].buffer, size), None, bound, spare), *origins)
    growth = bound - held[0].bound
    if steps is None and not statically_known_true(growth == 0):
        raise Mismatch("a list grows without a limit; use a `for` loop, with `break` if need be")
    size = held[0].buffer.shape[0] + (0 if steps is None else rows.largest([0, growth * steps - held[0].spare]))
    return AnyRows(Rows(rows.grown(held[0].buffer, size), None, held[0].bound, growth), *origins, growth)


def _as_rows(sample: Sample, like: torch.Tensor) -> Rows:
    if isinstance(sample.contents, Rows):
        return sample.contents
    tensors = [part.contents for part in (sample.contents or {}).values()]
    buffer = torch.stack(tensors) if tensors else torch.zeros([0, *like.shape[1:]], dtype=like.dtype)
    return Rows(buffer, len(tensors), len(tensors))


def _optional(sample: Sample) -> dict[Any, Sample]:
    if isinstance(sample.value, Maybe):
        return sample.contents
    if sample.value is UNINITIALIZED:
        return {}
    return {0: Sample(False)} if sample.value is None else {0: Sample(True), 1: sample}


def _same(a: Any, b: Any) -> bool:
    if a is b or (rows_of(a) is not None and rows_of(a) is rows_of(b)):
        return True
    if number_type(a) is number_type(b) is torch.int64:
        return statically_known_true(a == b)
    return type(a) is type(b) and isinstance(a, float | str | torch.device) and repr(a) == repr(b)


def _require_alike(tensors: Sequence[torch.Tensor], *, same_sizes: bool) -> None:
    first = tensors[0]
    for other in tensors[1:]:
        is_alike = (other.dtype, other.dim()) == (first.dtype, first.dim())
        if not is_alike or (same_sizes and not statically_known_true(sym_eq(other.shape, first.shape))):
            raise Mismatch(f"a tensor may be {first.dtype}{list(first.shape)} or {other.dtype}{list(other.shape)}")


def _describe(sample: Sample) -> str:
    if isinstance(sample.value, dict):
        return f"a dict with the keys {list(sample.contents)}"
    if sample.contents is not None:
        return f"a {type(sample.value).__name__.lower().removeprefix('fake')}"
    return f"a number of {dtype}" if (dtype := number_type(sample.value)) else repr(sample.value)
