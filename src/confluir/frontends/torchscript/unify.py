"""Finds the one form that fits all the samples of a value."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from confluir.frontends.torchscript import rows
from confluir.frontends.torchscript.forms import (
    NOTHING,
    AnyNumber,
    AnyRows,
    AnyTensor,
    Composite,
    Fixed,
    Form,
    Growing,
    Mismatch,
    Snapshot,
    as_optional,
    as_rows,
)
from confluir.frontends.torchscript.memory import AliasTracker
from confluir.frontends.torchscript.values import (
    UNINITIALIZED,
    Maybe,
    Rows,
    boxed,
    depends_on_data,
    number_type,
    rows_of,
)


@dataclass(frozen=True)
class Unifier:
    """In a loop, the first sample is the one that it starts with."""

    memory: AliasTracker
    in_loop: bool = False
    steps: Any = None  # the most that the loop takes, if that is known
    lets_grow: bool = False

    def form(self, samples: Sequence[Snapshot]) -> Form:
        known = [each for each in samples if each.value is not UNINITIALIZED]
        if not known:
            return Fixed(UNINITIALIZED)
        values = [each.value for each in known]
        is_plain = values[0] is None or isinstance(values[0], str | int | float)
        if all(_same(value, values[0]) for value in values) and (is_plain or len(known) == len(samples)):
            return Fixed(values[0])
        if any(value is None or isinstance(value, Maybe) for value in values):
            return self._composite(Maybe, values, list(map(as_optional, samples)), (0, 1))
        if all(isinstance(each.contents, torch.Tensor) for each in known):
            return self._tensor(values, [each.contents for each in known])
        if len(types := set(map(number_type, values))) == 1 and (dtype := types.pop()) is not None:
            return AnyNumber(dtype)
        if len(set(map(type, values))) == 1 and known[0].contents is not None:
            keys = [list(each.contents) if isinstance(each.contents, dict) else None for each in known]
            if None not in keys and all(each == keys[0] for each in keys):
                return self._composite(type(values[0]), values, [each.contents or {} for each in samples], keys[0])
            if isinstance(values[0], list):
                return self._rows(samples)
        other = next((each for each in known if _describe(each) != _describe(known[0])), known[-1])
        raise Mismatch(f"a value may be {_describe(known[0])} or {_describe(other)}")

    def _composite(self, kind: type, values: list[Any], contents: Sequence[dict[Any, Snapshot]], keys: Any) -> Form:
        parts = {key: self.form([each.get(key, NOTHING) for each in contents]) for key in keys}
        return Composite(parts, kind, self.memory.origins(values))

    def _tensor(self, values: list[Any], tensors: list[torch.Tensor]) -> Form:
        memory, first, dims = self.memory, tensors[0], _differing(tensors)
        if not (dims and self.in_loop):
            is_strided = memory.is_written and any(memory.may_be_strided(x) for x in values if torch.is_tensor(x))
            return AnyTensor(tensors, is_strided, memory, [] if dims else memory.twins(values), memory.origins(values))
        length = first.shape[dims[0]]
        added = [memory.lengths.differences(tensor.shape[dims[0]], length) for tensor in tensors]
        if self.lets_grow and self.steps is not None and len(dims) == 1 and all(added) and not depends_on_data(length):
            return Growing(first, dims[0], max(map(max, added)), self.steps, memory, memory.origins(values))
        raise _unlike(first, next(tensor for tensor in tensors if _differing([first, tensor])))

    def _rows(self, samples: Sequence[Snapshot]) -> Form:
        parts = [part for each in samples if isinstance(each.contents, dict) for part in each.contents.values()]
        earlier = [each.contents for each in samples if isinstance(each.contents, Rows)]
        has_numbers = any(number_type(part.value) for part in parts) or any(each.has_numbers for each in earlier)
        if not has_numbers and not all(isinstance(part.contents, torch.Tensor) for part in parts):
            raise Mismatch("a list of something other than tensors or numbers changes its length")
        likes = [each.buffer for each in earlier]
        likes += [(boxed(part.value) if has_numbers else part.contents).unsqueeze(0) for part in parts]
        if set(_differing(likes)) - {0}:
            raise Mismatch("a list whose length varies has tensors of different shapes")
        held = [as_rows(each, likes[0]) for each in samples]
        bound, first = rows.largest(each.bound for each in held), held[0]
        if not self.in_loop:
            growth, size = 0, rows.largest(each.buffer.shape[0] for each in held)
            spare = rows.smallest(each.spare + size - each.buffer.shape[0] for each in held)
        elif self.steps is not None or statically_known_true(bound == first.bound):
            growth, spare, bound = bound - first.bound, bound - first.bound, first.bound
            needed = 0 if self.steps is None else growth * self.steps
            size = first.buffer.shape[0] + rows.largest([0, needed - first.spare])
        else:
            raise Mismatch("a list grows without a limit; use a `for` loop, with `break` if need be")
        room = Rows(rows.grown(first.buffer, size), None, bound, spare, has_numbers)
        contents = [*(each.buffer for each in earlier), *(part.value for part in parts)]
        return AnyRows(room, self.memory.origins(each.value for each in samples), self.memory.origins(contents), growth)


def _same(a: Any, b: Any) -> bool:
    if a is b or (rows_of(a) is not None and rows_of(a) is rows_of(b)):
        return True
    if number_type(a) is number_type(b) is torch.int64:
        return statically_known_true(a == b)
    return type(a) is type(b) and isinstance(a, float | str | torch.device) and repr(a) == repr(b)


def _differing(tensors: Sequence[torch.Tensor]) -> list[int]:
    """The dimensions in which they may differ."""
    first = tensors[0]
    for other in tensors:
        if (other.dtype, other.dim()) != (first.dtype, first.dim()):
            raise _unlike(first, other)
    columns = enumerate(zip(*(tensor.shape for tensor in tensors), strict=True))
    return [dim for dim, sizes in columns if not all(statically_known_true(size == sizes[0]) for size in sizes)]


def _unlike(a: torch.Tensor, b: torch.Tensor) -> Mismatch:
    return Mismatch(f"a tensor may be {a.dtype}{list(a.shape)} or {b.dtype}{list(b.shape)}")


def _describe(sample: Snapshot) -> str:
    if isinstance(sample.value, dict):
        return f"a dict with the keys {list(sample.contents)}"
    if sample.contents is not None:
        return "a tensor" if isinstance(sample.contents, torch.Tensor) else f"a {type(sample.value).__name__}"
    return f"a number of {dtype}" if (dtype := number_type(sample.value)) else repr(sample.value)
