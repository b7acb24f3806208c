"""Finds where a source's result depends on the layout of its inputs, of which compiled code knows nothing.

It can in three ways: the source asks about strides, it addresses memory with `as_strided`, or it updates a tensor that
`reshape` or `contiguous` may or may not have copied. The trace only notes where that might be so. If it is anywhere,
the source runs again with each such op made to copy, and with other answers to its questions.
"""

import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from confluir.errors import Error, UnsupportedError
from confluir.frontends.plain_numbers import is_asked_by_user
from confluir.frontends.probing.dataflow import Dataflow, outcome_of
from confluir.frontends.torch.memory import READERS, call_and_find_updates, name_of_function, storage_of, tensors_in
from confluir.frontends.torch.modes import CaptureMode
from confluir.frontends.torch.source_lines import current_line
from confluir.runtime.assumptions import Aspect, Placement

# The position of an input, and what about its layout counts.
Influence = tuple[int, Aspect]
# With the op and the line that each counts for.
Demands = dict[Influence, str]

_RESHAPES = ("reshape", "reshape_as", "flatten", "ravel")
_BY_ADDRESS = ("as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter", "_reshape_alias")
_BY_ADDRESS_FROM_START = ("resize", "resize_", "resize_as", "resize_as_")
_ASKS_FOR_NUMBERS = {"stride": "strides", "sym_stride": "strides", "dim_order": "strides"}
_ASKS_FOR_NUMBERS |= {"storage_offset": "offset", "sym_storage_offset": "offset"}
_ASKS_FOR_STORAGE = ("is_set_to", "_is_view", "storage", "untyped_storage")
_GET_BASE = vars(torch._C.TensorBase)["_base"].__get__
# Most ops lay out their results like their operands, but these do not.
_ROW_MAJOR = {"linear", "matmul", "mm", "bmm", "addmm", "embedding", "layer_norm", "softmax", "log_softmax", "repeat"}
_ROW_MAJOR |= {"new_zeros", "new_ones", "new_full", "new_empty", "new_tensor"}
# The modules through which a call reaches a mode.
_MESSENGERS = (
    "confluir.frontends.torch.",
    "confluir.frontends.lazy.",
    "torch.overrides",
    "torch._tensor",
    "torch._ops",
)
_IS_A_COPY = "is the result another object"
_MAX_RUNS = 16


class Question(NamedTuple):
    """A truth about a layout that the source asked for. In a loop, the same is asked again."""

    cause: str
    influences: frozenset[Influence]
    details: str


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
        if name in _ASKS_FOR_STORAGE or function == _GET_BASE:
            self._require_own_storage(operands)
        result, updated = call_and_find_updates(function, args, kwargs, operands)
        made = list(tensors_in(result))
        if name in (*_ASKS_FOR_NUMBERS, "is_contiguous", "sym_is_contiguous"):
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
        if name in (*_BY_ADDRESS, *_BY_ADDRESS_FROM_START):
            position = 4 if name == "as_strided_scatter" else 3
            has_offset = kwargs.get("storage_offset", args[position] if len(args) > position else None) is not None
            own = self._influences_on(operands[0])
            self._demand(own if has_offset and name in _BY_ADDRESS else _without_offsets(own), name)
        elif any(map(_addresses_memory, args)):
            self._demand(influences, "as_strided")
        elif _copies_by_layout(name, operands[0], made[0], memory_format):
            return self._maybe_copy(name, operands[0], result)

        is_fixed = name in _ROW_MAJOR or memory_format not in (None, torch.preserve_format)
        orders = frozenset[Influence]((position, "order") for position, _ in _without_offsets(influences))
        for tensor in made:
            self._follow(tensor, frozenset() if is_fixed or _rank_of(tensor) < 2 else orders)
        return result

    def finish(self, lasting: Iterable[Any]) -> None:
        """The caller reads the results, and the inputs and the state too."""
        self._read(list(tensors_in(list(lasting))))

    def _require_own_storage(self, tensors: Sequence[torch.Tensor]) -> None:
        inputs = set(map(storage_of, tensors_in(self._inputs)))
        if not inputs.isdisjoint(map(storage_of, tensors)) and is_asked_by_user(_asking_frame()):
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
            is_copied = result is not source or self._ask(Question(_cause(name), deciding, _IS_A_COPY), True)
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

    def _answer(self, name: str, tensor: torch.Tensor, truth: Any, details: str) -> Any:
        aspect, influences = _ASKS_FOR_NUMBERS.get(name), self._influences_on(tensor)
        if aspect == "offset":
            if any(tensor is each for each in self._inputs):  # where a view starts follows from the strides too
                influences -= _without_offsets(influences)
        else:
            influences = frozenset(
                (position, "strides" if aspect else own) for position, own in _without_offsets(influences)
            )
        if not influences or _is_asked_by_torch():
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
            return tuple(_Hidden(number, dim, ask, reveal) for dim, number in enumerate(truth))
        return _Hidden(truth, None, ask, reveal)


def _comparison(compare: Callable[[Any, Any], Any]) -> Any:
    def method(self: "_Hidden", other: Any) -> bool:
        number = other.number if isinstance(other, _Hidden) else other
        return self.ask(compare(self.number, number), (self.dim, compare.__name__, number))

    return method


def _use(function: Callable[..., Any]) -> Any:
    return lambda self, *others: function(self.reveal(self.number), *others)


@dataclass(eq=False, repr=False)
class _Hidden:
    """A stride in a rehearsal. To compare it is to ask a question, and any other use of it counts as it is."""

    number: Any
    dim: int | None
    ask: Callable[[Any, Any], bool]
    reveal: Callable[[Any], Any]

    __eq__, __ne__, __lt__ = map(_comparison, (operator.eq, operator.ne, operator.lt))
    __le__, __gt__, __ge__ = map(_comparison, (operator.le, operator.gt, operator.ge))
    __index__, __bool__, __repr__ = _use(int), _use(bool), _use(repr)
    __add__ = __radd__ = _use(operator.add)
    __mul__ = __rmul__ = _use(operator.mul)


def confirmed(suspected: Demands, rehearse: Callable[[frozenset[Question]], tuple[Dataflow, LayoutWatch]]) -> Demands:
    """Those of the trace's suspicions that hold up, and what the paths that it did not take add to them."""
    if not suspected:
        return {}
    try:
        reference, watch = rehearse(frozenset())
    except Error:
        return suspected
    spell = reference.speller({})
    expected = outcome_of(reference, spell, {}, {})
    found, tried, runs = watch.demands, set[Question](), 0

    pending = [frozenset({question}) for question in watch.questions]
    for denied in pending:
        at_stake = {influence: question.cause for question in denied for influence in question.influences}
        is_settled = any(question.influences <= found.keys() for question in denied)  # calls are held to the answer
        # Each question is denied at least once. Their combinations get the runs that are left.
        if is_settled or (runs >= _MAX_RUNS and denied <= tried):
            continue
        runs, tried = runs + 1, tried | denied
        try:
            run, watch = rehearse(denied)
        except Error:
            found = at_stake | found
            continue
        if outcome_of(run, spell, {}, {}) != expected:
            found = at_stake | found
        elif all(question.details != _IS_A_COPY for question in denied):  # or else it is the trace's own path
            found = watch.demands | found
            larger = [denied | {question} for question in watch.questions if runs < _MAX_RUNS or question not in tried]
            pending += [each for each in larger if each not in pending]
    return found


def may_depend_on_layout(module: GraphModule) -> bool:
    """False for most graphs, which neither update a tensor nor use its strides."""
    targets = [node.target for node in module.graph.nodes]
    updates = any(isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable for target in targets)
    return updates or _addresses_memory(module) or any(name_of_function(x) in _ASKS_FOR_NUMBERS for x in targets)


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


def _copies_by_layout(name: str, source: torch.Tensor, result: torch.Tensor, memory_format: Any) -> bool:
    """Whether it is up to the strides of `source` if the result is a view of it."""
    if name in ("contiguous", "ravel"):
        return True
    if name in _RESHAPES:
        return not _boundaries(source) <= _boundaries(result)  # splitting dimensions never copies
    is_conversion = name in ("to", "type", "cpu", "float", "double", "half", "bfloat16", "long", "int")
    return is_conversion and memory_format not in (None, torch.preserve_format) and source.dtype is result.dtype


def _boundaries(tensor: torch.Tensor) -> set[Any]:
    sizes = [size.node.expr if isinstance(size, torch.SymInt) else size for size in tensor.shape]
    return set(accumulate(sizes, operator.mul, initial=1))


def _addresses_memory(body: Any) -> bool:
    """No mode sees into the body of `torch.cond` or of a loop."""
    if not isinstance(body, GraphModule):
        return False
    bodies = [module for module in body.modules() if isinstance(module, GraphModule)]
    targets = [node.target for module in bodies for node in module.graph.nodes]
    return any((target if isinstance(target, str) else name_of_function(target)) in _BY_ADDRESS for target in targets)


def _asking_frame() -> FrameType:
    frame = sys._getframe(1)
    while _module_of(frame).startswith(_MESSENGERS) and frame.f_back:
        frame = frame.f_back
    return frame


def _is_asked_by_torch() -> bool:
    """Its tracing machinery, unlike its layers, looks at strides for ends of its own."""
    module = _module_of(_asking_frame())
    return module.startswith("torch.") and not module.startswith(("torch.nn.", "torch.fx.interpreter"))


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""
