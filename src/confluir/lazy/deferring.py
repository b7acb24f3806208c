"""Decides, op by op, whether to record it or to run it now."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakSet

import torch

from confluir.dynamo import fallback
from confluir.dynamo.options import Options
from confluir.frontends.lazy.calls import OpCall, ResultLayouts
from confluir.frontends.lazy.memory import PendingMemory
from confluir.frontends.lazy.recorder import NOT_PLAIN, Recorder, can_record, tensors_in
from confluir.frontends.lazy.trace import Value
from confluir.frontends.lazy.views import View
from confluir.frontends.torch.decompositions.table import below_autograd, name_of
from confluir.frontends.torch.op_kinds import LOOKUPS, is_draw, is_random
from confluir.frontends.torch.sandbox.source_lines import current_line
from confluir.ir import schemas
from confluir.ir.locations import UNKNOWN
from confluir.lazy.copies import Copies
from confluir.lazy.execution import run_pending
from confluir.lowering.registry import ops_with_rules
from confluir.lowering.unsupported import Refusal, refuse

_MOST_STEPS = 20_000
_LARGEST_COPIED_TABLE = 4 << 20  # in bytes
# These move memory or hand it to others, and compute nothing.
_MEMORY_MOVERS = ("aten::resize", "aten::set_", "c10d::", "_c10d_functional::", "profiler::")
# Fake tensors take their results for plain ones.
_QUANTIZERS = ("aten.quantize_per_", "aten._make_per_")

_lent: WeakSet[torch.UntypedStorage] = WeakSet()


@dataclass
class Statistics:
    """Counts for one `tracing` block."""

    compiles: int = 0
    runs: int = 0


class Deferring(Recorder):
    def __init__(self, options: Options) -> None:
        super().__init__()
        self.statistics, self.is_paused, self._options = Statistics(), False, options
        self._in_eager: dict[tuple[str, str], Refusal] = {}
        self.is_in_optimizer_step = False
        self._copies = Copies()
        # What this block has computed and shown to nobody, so that only recorded ops can change it.
        self._private: WeakSet[torch.UntypedStorage] = WeakSet()
        self._table: torch.UntypedStorage | None = None  # one that the op being recorded reads in place

    def flush(self) -> None:
        memory, self.memory = self.memory, PendingMemory()
        self._copies = Copies()
        if memory.pending:
            self._private.update(storage for storage, pending in memory.pending.items() if pending.is_new)
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                self.statistics.compiles += run_pending(memory, self._options, self._note)
            self.statistics.runs += 1

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self.flush()
        before, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = before

    def warn(self) -> None:
        fallback.report(list(self._in_eager.values()), allowed=True)

    def after_backward(self) -> None:
        self.flush()

    def need(self, tensors: Sequence[torch.Tensor], *, may_write: bool = False) -> None:
        waits = self.memory.involves if may_write else self.memory.pending.__contains__
        # Any other kind of tensor may be made of plain ones.
        if any(not _is_one_storage(x) or waits(x.untyped_storage()) for x in tensors):
            self.flush()
        if may_write:
            self._private.difference_update(x.untyped_storage() for x in tensors if _is_one_storage(x))

    def lend(self, tensor: torch.Tensor) -> None:
        if _is_one_storage(tensor):
            _lent.add(tensor.untyped_storage())

    def handle(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.is_paused:
            return op(*args, **kwargs)
        if not isinstance(op, torch._ops.OpOverload):
            self.flush()
            return self._run_now(op, args, kwargs, "it is a higher-order op")
        call = OpCall(op, args, kwargs)
        if op.name().startswith(_MEMORY_MOVERS):
            return self._run_now(op, args, kwargs, None)
        if not can_record(call):
            return self._run_now(op, args, kwargs, NOT_PLAIN)
        views = [View.of(tensor) for tensor in call.tensors]
        if is_random(op):
            return self._draw(call, views, args, kwargs)
        if isinstance(outcome := call.outcome(views) if _may_lower(op) else "", str):
            return self._run_now(op, args, kwargs, outcome)
        if any(views[position].may_overlap for position in call.form.written) or self._is_scalar_arithmetic(
            call, outcome
        ):
            return self._run_now(op, args, kwargs, None)

        storages = [tensor.untyped_storage() for tensor in call.tensors]
        if len(self.memory.trace.steps) > _MOST_STEPS or not all(map(self.memory.can_follow, storages, views)):
            self.flush()
        written = [storages[position] for position in call.form.written]
        if len(set(written)) < len(written):
            return self._run_now(op, args, kwargs, "it updates two views of one tensor")
        # Running at once costs less than copying a large table for a few of its rows.
        is_lookup = op in LOOKUPS and self._needs_copy(storages[0]) and args[0].nbytes > _LARGEST_COPIED_TABLE
        self._table = storages[0] if is_lookup else None
        result = self.record(call, views, outcome)
        if is_lookup or not all(self._can_update_later(call.tensors[position]) for position in call.form.written):
            self.flush()
        return result

    def read(self, storage: torch.UntypedStorage, view: View) -> Value:
        if view.numel and self._needs_copy(storage) and storage is not self._table:
            storage, view = self._copies.of(storage, view)
        return super().read(storage, view)

    def _needs_copy(self, storage: torch.UntypedStorage) -> bool:
        return storage not in self.memory.pending and storage not in self._private

    def _can_update_later(self, tensor: torch.Tensor) -> bool:
        """Not if its memory is also a NumPy array's, a file's or the like. A step ends in a flush anyway."""
        storage = tensor.untyped_storage()
        is_torchs_alone = storage.resizable() and not storage.is_shared() and storage not in _lent
        return is_torchs_alone or (self.is_in_optimizer_step and isinstance(tensor, torch.nn.Parameter))

    def _is_scalar_arithmetic(self, call: OpCall, outcome: ResultLayouts) -> bool:
        """Arithmetic on known scalars, such as an optimizer's count of steps, which Python is about to ask for."""
        if any(isinstance(result, View) and result.shape for result in outcome.results):
            return False
        return not any(x.ndim or self.memory.involves(x.untyped_storage()) for x in call.tensors)

    def _draw(self, call: OpCall, views: Sequence[View], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """torch draws random numbers as the code runs, so that they are the ones that eager would get."""
        op = call.form.op
        if not is_draw(op, len(call.tensors)):
            return self._run_now(op, args, kwargs, "it draws random numbers")
        if call.form.written:
            storage = call.tensors[0].untyped_storage()
            pending = self.memory.pending.get(storage)
            if not (pending and pending.is_new and pending.view == views[0]):
                return self._run_now(op, args, kwargs, None)
            del self.memory.pending[storage]
        return op(*args, **kwargs)

    def _run_now(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], reason: str | None) -> Any:
        """Without a reason, it does not count as a fallback; nor does an op that only reads a value out."""
        self.need(tensors_in(args, kwargs), may_write=op is not torch.ops.aten._local_scalar_dense.default)
        schema = getattr(op, "_schema", None)
        computes = schema is None or schema.is_mutable or any("Tensor" in str(item.type) for item in schema.returns)
        if reason is None or not computes:
            return op(*args, **kwargs)
        refusal = Refusal(name_of(op), current_line() or UNKNOWN, reason)
        result = op(*args, **kwargs)  # first, as it may be a mistake, for which eager has the better message
        self._note([refusal])
        return result

    def _note(self, refusals: Sequence[Refusal]) -> None:
        if refusals and not self._options.fallback:
            raise refuse(refusals, "native code")
        self._in_eager.update({refusal[:2]: refusal for refusal in refusals})


def _is_one_storage(tensor: torch.Tensor) -> bool:
    return torch._C._has_storage(tensor) and not tensor._python_dispatch


def _may_lower(op: Any) -> bool:
    if op.namespace != "aten" and op._schema.is_mutable:  # which torch.func.functionalize refuses
        return False
    name = _base_name(name_of(op))
    if name.startswith(_QUANTIZERS):
        return False
    return name in _aten_base_names() or any(_base_name(ruled) == name for ruled in ops_with_rules())


@cache
def _aten_base_names() -> frozenset[str]:
    return frozenset(map(_base_name, [*map(name_of, below_autograd()), *ops_with_rules(), *schemas.table()]))


def _base_name(name: str) -> str:
    """An op's name, less the overload and the mark of an update in place."""
    return ".".join(name.split(".")[:2]).removesuffix("_functional").removesuffix("_")
