"""Finds where a source's result depends on the layout of its inputs, of which compiled code knows nothing.

It can in three ways: the source asks about strides, it addresses memory with `as_strided`, or it updates a tensor that
`reshape` or `contiguous` may or may not have copied. The trace only notes where that might be so. If it is anywhere,
the source runs again with each such op made to copy, and with other answers to its questions.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from confluir.errors import UnsupportedError
from confluir.frontends.plain_numbers import is_asked_by_user
from confluir.frontends.torch.sandbox.modes import CaptureMode
from confluir.frontends.torch.sandbox.source_lines import current_line
from confluir.frontends.torch.watching.layout_ops import (
    ASKS_FOR_FLAG,
    ASKS_FOR_LAYOUT,
    ASKS_FOR_NUMBERS,
    ASKS_FOR_STORAGE,
    BY_ADDRESS,
    BY_ADDRESS_FROM_START,
    GET_BASE,
    ROW_MAJOR,
    addresses_memory,
    copies_by_layout,
    ops_in,
)
from confluir.frontends.torch.watching.layout_questions import (
    IS_A_COPY,
    Demands,
    HiddenStride,
    Influence,
    Question,
    asking_frame,
    is_asked_by_torch,
)
from confluir.frontends.torch.watching.memory import (
    READERS,
    call_and_find_updates,
    name_of_function,
    storage_of,
    tensors_in,
)
from confluir.runtime.assumptions import Aspect, Placement


class LayoutWatch(CaptureMode):
    """With `denied` it is for a rehearsal, in which those questions get the opposite answer."""

    def __init__(self, inputs: Sequence[Any], denied: frozenset[Question] | None = None) -> None:
        super().__init__()
        self.demands: Demands = {}
        self.questions: dict[Question, None] = {}
        self.placements = {n: _placement(x) for n, x in enumerate(inputs) if isinstance(x, torch.Tensor)}
        self._inputs, self._denied = inputs, denied
        self._tensors = list(tensors_in(inputs))  # holding on to them keeps their storages' numbers from being reused
        # All of these go by storage.
        self._influences: dict[int, frozenset[Influence]] = {
            storage_of(tensor): frozenset({(position, "spacing"), (position, "offset")})
            for position, tensor in enumerate(inputs)
            if isinstance(tensor, torch.Tensor)
        }
        self._twins: dict[int, tuple[set[int], Demands]] = {}  # those that may be one, and what decides that
        self._stale: dict[int, Demands] = {}  # a twin has been updated
        self._made_contiguous: dict[int, torch.Tensor] = {}  # the operand, by the id of the result

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, operands = name_of_function(function), list(tensors_in((args, kwargs)))
        if name in ASKS_FOR_STORAGE or function == GET_BASE:
            self._require_own_storage(operands)
        result, updated = call_and_find_updates(function, args, kwargs, operands)
        made = list(tensors_in(result))
        if function in ASKS_FOR_FLAG:
            return self._answer_flag(ASKS_FOR_FLAG[function], operands[0], result)
        if name in ASKS_FOR_LAYOUT:
            return self._answer(name, operands[0], result, repr((args[1:], kwargs)))
        if name == "copy_" and len(operands) == 2 and any(operands[0] is each for each in self._inputs):
            return self._overwrite(*operands)
        if made or updated or name in READERS:
            self._read(operands)
        for storage in map(storage_of, updated):
            self._update(storage)
        if not made or not operands:
            return result

        influences = frozenset().union(*map(self._influences_on, operands))
        memory_format = next((x for x in (*args, *kwargs.values()) if isinstance(x, torch.memory_format)), None)
        for asked in sorted(set().union(*map(ops_in, args)).intersection(ASKS_FOR_LAYOUT)):
            self._demand(
                influences if ASKS_FOR_NUMBERS.get(asked) == "offset" else _on_strides(asked, influences), asked
            )
        if name in (*BY_ADDRESS, *BY_ADDRESS_FROM_START):
            position = 4 if name == "as_strided_scatter" else 3
            has_offset = kwargs.get("storage_offset", args[position] if len(args) > position else None) is not None
            own = self._influences_on(operands[0])
            self._demand(own if has_offset and name in BY_ADDRESS else _without_offsets(own), name)
        elif any(map(addresses_memory, args)):
            self._demand(influences, "as_strided")
        elif copies_by_layout(name, operands[0], made[0], memory_format):
            return self._maybe_copy(name, operands[0], result)

        is_fixed = name in ROW_MAJOR or memory_format not in (None, torch.preserve_format)
        orders = frozenset[Influence]((position, "order") for position, _ in _without_offsets(influences))
        for tensor in made:
            self._follow(tensor, frozenset() if is_fixed or _rank_of(tensor) < 2 else orders)
        return result

    def finish(self, lasting: Iterable[Any]) -> None:
        """The caller reads the results, and the inputs and the state too."""
        self._read(list(tensors_in(list(lasting))))

    def _require_own_storage(self, tensors: Sequence[torch.Tensor]) -> None:
        inputs = set(map(storage_of, tensors_in(self._inputs)))
        if not inputs.isdisjoint(map(storage_of, tensors)) and is_asked_by_user(asking_frame()):
            problem = f"the code at {current_line()} looks at the storage behind an input"
            raise UnsupportedError(f"{problem}, which a compiled call does not see; use the tensor's values and shape")

    def _influences_on(self, tensor: torch.Tensor) -> frozenset[Influence]:
        return self._influences.get(storage_of(tensor), frozenset())

    def _follow(self, tensor: torch.Tensor, influences: frozenset[Influence]) -> None:
        self._influences.setdefault(storage_of(tensor), influences)
        self._tensors.append(tensor)

    def _demand(self, influences: Iterable[Influence], name: str) -> None:
        self.demands = dict.fromkeys(influences, _cause(name)) | self.demands

    def _maybe_copy(self, name: str, source: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
        influences = self._influences_on(source)
        deciding = _without_offsets(influences)
        if deciding and self._denied is None and result is source:  # which the source can tell with `is`
            self._demand(deciding, name)
        elif deciding and self._denied is not None:
            is_copied = result is not source or self._ask(Question(_cause(name), deciding, IS_A_COPY), True)
            result = result.clone() if is_copied else result
        self._follow(result, influences - deciding if name in ("contiguous", "ravel") else influences)
        if name == "contiguous":
            self._made_contiguous[id(result)] = source
        if deciding:
            twins, demands = self._twins.setdefault(storage_of(source), ({storage_of(source)}, {}))
            twins.add(storage_of(result))
            demands.update({influence: _cause(name) for influence in deciding if influence not in demands})
            self._twins[storage_of(result)] = twins, demands
        return result

    def _update(self, storage: int) -> None:
        twins, demands = self._twins.get(storage, (set(), {}))
        if self._denied is None:
            self.demands = demands | self.demands
        for twin in twins - {storage}:
            self._stale[twin] = dict(demands)

    def _overwrite(self, whole: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        """After `x.copy_(y)` it no longer matters whether `y` was `x` all along."""
        self._read([source])
        self._update(storage_of(whole))
        for tensor in (whole, source) if self._made_contiguous.get(id(source)) is whole else (whole,):
            self._stale.pop(storage_of(tensor), None)
        return whole

    def _read(self, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in tensors if self._stale else ():
            self.demands = self._stale.get(storage_of(tensor), {}) | self.demands

    def _ask(self, question: Question, truth: bool) -> bool:
        self.questions[question] = None
        return truth != (question in (self._denied or ()))

    def _answer_flag(self, flag: Aspect, tensor: torch.Tensor, truth: bool) -> bool:
        """Without gradients, only an input and its views have that input's flags, and only they have its offset."""
        influences = frozenset((position, flag) for position, own in self._influences_on(tensor) if own == "offset")
        if not influences or not is_asked_by_user(asking_frame()):
            return truth
        if self._denied is None:
            self._demand(influences, flag)
            return truth
        return self._ask(Question(_cause(flag), influences, str(truth)), truth)

    def _answer(self, name: str, tensor: torch.Tensor, truth: Any, details: str) -> Any:
        aspect, influences = ASKS_FOR_NUMBERS.get(name), self._influences_on(tensor)
        if aspect == "offset":
            if any(tensor is each for each in self._inputs):  # where a view starts follows from the strides too
                influences -= _without_offsets(influences)
        else:
            influences = _on_strides(name, influences)
        if not influences or is_asked_by_torch():
            return truth
        if self._denied is None:
            self._demand(influences, name)
            return truth

        def ask(answer: Any, more: Any = ()) -> bool:
            return self._ask(Question(_cause(name), influences, f"{details} {more} {bool(answer)}"), bool(answer))

        if aspect is None:
            return ask(truth)
        demands = dict.fromkeys(influences, _cause(name))

        def reveal(number: Any) -> Any:
            self.demands = demands | self.demands
            return number

        if isinstance(truth, tuple | list):
            return tuple(HiddenStride(number, dim, ask, reveal) for dim, number in enumerate(truth))
        return HiddenStride(truth, None, ask, reveal)


def _on_strides(question: str, influences: frozenset[Influence]) -> frozenset[Influence]:
    is_exact = question in ASKS_FOR_NUMBERS
    return frozenset((position, "strides" if is_exact else own) for position, own in _without_offsets(influences))


def _without_offsets(influences: frozenset[Influence]) -> frozenset[Influence]:
    return frozenset(influence for influence in influences if influence[1] != "offset")


def _cause(name: str) -> str:
    return f"{name} at {line}" if (line := current_line()) else name


def _placement(tensor: torch.Tensor) -> Placement:
    """At the example's sizes."""

    def hints(*sizes: Any) -> tuple[int, ...]:
        return tuple(size.node.hint if isinstance(size, torch.SymInt) else size for size in sizes)

    return Placement(hints(*tensor.shape), hints(*tensor.stride()), *hints(tensor.storage_offset()))


def _rank_of(tensor: torch.Tensor) -> int:
    with torch._C.DisableTorchFunction():
        return tensor.ndim
