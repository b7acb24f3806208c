"""Compiles a trace, or finds its code from an earlier time, and fills in the tensors that wait for it."""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch

from confluir.dynamo.options import Options
from confluir.dynamo.runner import Runner
from confluir.dynamo.trials import summary
from confluir.frontends.lazy.blame import is_our_bug
from confluir.frontends.lazy.memory import Pending, PendingMemory
from confluir.frontends.lazy.trace import Function, Trace, TraceStep
from confluir.frontends.torch.decompositions.table import name_of
from confluir.frontends.torch.sandbox.confinement import join_capture
from confluir.frontends.torch.sandbox.isolation import alone_and_quiet
from confluir.ir.locations import UNKNOWN
from confluir.lowering.unsupported import Refusal

_MOST_TRACES = 256
Place = tuple[int, int]  # the number of a step, and of one of its numbers


@dataclass
class _Compiled:
    """A number is a constant until the trace recurs with another in its place; from then on it is an input."""

    constants: dict[Place, str]
    lifted: list[Place]
    runner: Runner | None = None  # None if it has to run in eager
    refusals: dict[Refusal, None] = field(default_factory=dict)

    def note(self, refusals: Iterable[Refusal]) -> None:
        self.refusals.update(dict.fromkeys(refusals))

    def fits(self, numbers: dict[Place, str]) -> bool:
        return self.constants.items() <= numbers.items()


_cache: OrderedDict[tuple[Any, ...], _Compiled] = OrderedDict()
_lock = threading.Lock()


def run_pending(memory: PendingMemory, options: Options, report: Callable[[Sequence[Refusal]], None]) -> bool:
    """Returns whether it had to compile. After an error, every tensor that does not depend on it is still right."""
    trace, waiting = memory.trace, sorted(memory.pending.items(), key=lambda item: item[1].value)
    results = [
        trace.add(TraceStep((_in_storage_order, tuple(item.view.order), item.view.dtype), (item.value,)))
        for _, item in waiting
    ]
    function = trace.function(results)
    with torch.inference_mode(), torch._C._DisableAutocast():
        arguments = trace.arguments(function)
        try:
            compiled, is_new, values = _run(trace, function, arguments, options)
        except BaseException:
            _store(waiting, function.run(arguments, trace.numbers.__getitem__, failures=[]))
            raise
        _store(waiting, values)
    report(list(compiled.refusals))
    return is_new


def _run(
    trace: Trace, function: Function, arguments: list[torch.Tensor], options: Options
) -> tuple[_Compiled, bool, list[Any]]:
    numbers = {(step, n): repr(x) for step, _ in function.steps for n, x in enumerate(trace.numbers[step])}
    offload = options.offload if isinstance(options.offload, str) else id(options.offload)
    key = function, offload, options.target, options.thread_count(), torch.get_default_dtype()
    with _lock:
        if (known := _cache.get(key)) is not None:
            _cache.move_to_end(key)

    def call(compiled: _Compiled) -> list[Any]:
        if compiled.runner is None:
            return function.run(arguments, trace.numbers.__getitem__)
        return compiled.runner(*arguments, *trace.lifted_arguments(compiled.lifted))

    if known is not None and known.fits(numbers):
        return known, False, call(known)

    def compile_and_call() -> tuple[_Compiled, bool, list[Any]]:
        lifted = [place for place, number in numbers.items() if known and known.constants.get(place) != number]
        compiled = _compile(trace, function, numbers, lifted, options)
        with torch.no_grad():
            return compiled, True, call(compiled)

    # Another thread has none of this one's modes, nor the state of the op that is being dispatched.
    with alone_and_quiet(), ThreadPoolExecutor(1, initializer=join_capture) as pool:
        outcome = pool.submit(compile_and_call).result()
    with _lock:
        _cache[key] = outcome[0]
        if len(_cache) > _MOST_TRACES:
            _cache.popitem(last=False)
    return outcome


def _compile(
    trace: Trace, function: Function, numbers: dict[Place, str], lifted: list[Place], options: Options
) -> _Compiled:
    compiled = _Compiled({place: numbers[place] for place in numbers.keys() - lifted}, lifted)
    try:
        module = trace.to_graph(function, lifted)
    except MemoryError:
        raise
    except Exception as error:
        if lifted:  # a decomposition branches on one of them
            return _compile(trace, function, numbers, [], options)
        if is_our_bug(error):
            raise
        ops = [(name_of(step.action.op), trace.lines[n]) for n, step in function.steps if hasattr(step.action, "op")]
        compiled.note(Refusal(name, line or UNKNOWN, summary(error)) for name, line in ops)
        return compiled
    compiled.runner = Runner(module, options, report=compiled.note)
    return compiled


def _in_storage_order(order: Sequence[int], dtype: torch.dtype, value: torch.Tensor) -> torch.Tensor:
    """Memory of its own, with the elements in the order that its storage has them in."""
    return value.permute(order).to(dtype).clone(memory_format=torch.contiguous_format)


def _store(waiting: Sequence[tuple[torch.UntypedStorage, Pending]], values: Sequence[torch.Tensor | None]) -> None:
    for (storage, (view, _, is_new)), value in zip(waiting, values, strict=True):
        if value is None:
            if is_new:
                view.onto(storage).fill_(math.nan if view.dtype.is_floating_point else 0)
        elif is_new and value.untyped_storage().nbytes() == storage.nbytes():
            storage._swap_data_ptr_(value.untyped_storage())
        else:
            view.onto(storage).permute(view.order).copy_(value)
