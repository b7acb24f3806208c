"""A compiled program that can be called like its source."""

import ctypes
import sys
import threading
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from confluir.errors import ArtifactError, InputError
from confluir.formula import Size, Symbol, substitute
from confluir.runtime import host, threads, updates
from confluir.runtime.abi import CACHE_LINE, TEAM_HEADER_BYTES, Binary, Entry, Slot
from confluir.runtime.arrays import NUMPY, TORCH, Arrays, framework_of
from confluir.runtime.loader import Image
from confluir.runtime.memory import ArenaPool, Block
from confluir.runtime.report import Report
from confluir.runtime.signature import Signature, Spec

_MAX_PLANS = 512
_EntryPoint = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@dataclass(frozen=True)
class _Plan:
    """All that follows from the shapes of one call's inputs."""

    sizes: list[int]
    result_shapes: list[tuple[int, ...]]
    scratch_offset: int
    arena_offset: int
    total_bytes: int


class Executable:
    """Native code with its prepared weights. Calls may overlap; if the program has state, they take turns."""

    def __init__(
        self,
        binary: Binary,
        signature: Signature,
        weights: Sequence[np.ndarray],
        state: Sequence[np.ndarray],
        example_sizes: Mapping[Symbol, Size],
        thread_count: int,
    ) -> None:
        self._binary, self._signature, self._threads = binary, signature, thread_count
        self._state = [np.array(tensor, order="C") for tensor in state]
        self._plans: dict[tuple[tuple[int, ...], ...], _Plan] = {}
        self._arenas = ArenaPool()
        self._state_lock = threading.Lock()
        arena_bytes = int(substitute(binary.run.arena_bytes, example_sizes))
        self.report = Report(list(binary.kernels), arena_bytes, binary.prepared_bytes)

        if missing := binary.features - host.cpu_flags():
            raise ArtifactError(f"this CPU lacks {', '.join(sorted(missing))}, which the compiled code needs")
        self._image = Image(binary.objects, binary.functions)
        self._run = _EntryPoint(self._image.address(binary.run.symbol))
        self._prepared = Block(binary.prepared_bytes)
        plan = self._plan(binary.prepare, {}, ())
        prepare = _EntryPoint(self._image.address(binary.prepare.symbol))
        self._invoke(prepare, binary.prepare, plan, Block(plan.total_bytes), list(map(NUMPY.address, weights)))

    def __repr__(self) -> str:
        inputs = ", ".join(map(str, self._signature.inputs))
        return f"<confluir.Executable({inputs}), kernels={len(self.report.kernels)}, threads={self._threads}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self._state:
            return self._call(args, kwargs)
        with self._state_lock:
            return self._call(args, kwargs)

    def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        signature = self._signature
        leaves = signature.flatten(args, kwargs)
        arrays, dense, addresses, shapes = self._accept(leaves)
        plan = self._plans.get(shapes) or self._plan_call(shapes)
        if signature.updates:
            updates.check(signature, leaves)
        specs = self._binary.results
        results = [arrays.empty(shape, spec.dtype) for shape, spec in zip(plan.result_shapes, specs, strict=True)]
        addresses += map(NUMPY.address, self._state)
        addresses += map(arrays.address, results)

        self._execute(plan, addresses)
        del dense  # copies of non-contiguous inputs had to outlive the call

        if signature.updates:  # only now, so that a failed call changes nothing
            updates.write_back(signature, leaves + self._state, results, arrays)
        for number in signature.numbers:
            results[number] = results[number].item()
        return signature.unflatten(iter(results[len(signature.updates) :]), args, kwargs)

    def run_in_place(self, addresses: list[int], shapes: tuple[tuple[int, ...], ...]) -> None:
        """For a program without results whose caller vouches for the memory. `shapes` are as `Spec.sizes`."""
        plan = self._plans.get(shapes) or self._plan_call(shapes)
        self._execute(plan, addresses)

    def _execute(self, plan: _Plan, addresses: list[int]) -> None:
        arena = self._arenas.take(plan.total_bytes)
        try:
            self._invoke(self._run, self._binary.run, plan, arena, addresses)
        finally:
            self._arenas.give_back(arena)

    def _accept(self, leaves: list[Any]) -> tuple[Arrays, list[Any], list[int], tuple[tuple[int, ...], ...]]:
        chosen: Arrays | None = None
        dense, addresses, shapes = [], [], []
        for value, spec in zip(leaves, self._signature.inputs, strict=True):
            if spec.number is not None:
                if isinstance(value, bool) or not isinstance(value, int | np.integer):
                    raise InputError(f"input {spec.name!r}: expected an int, got {type(value).__name__}")
                if value >= 1 << 63:
                    raise InputError(f"input {spec.name!r}: expected an int of at most 63 bits, got {value}")
                addresses.append(0)
                shapes.append((int(value),))
                continue
            arrays = framework_of(value, spec)
            chosen = TORCH if chosen is TORCH else arrays
            dense.append(arrays.accept(value, spec))
            addresses.append(arrays.address(dense[-1]))
            shapes.append(tuple(value.shape))
        if chosen is None:
            chosen = TORCH if self._signature.framework == "torch" and "torch" in sys.modules else NUMPY
        return chosen, dense, addresses, tuple(shapes)

    def _plan_call(self, shapes: tuple[tuple[int, ...], ...]) -> _Plan:
        plan = self._plan(self._binary.run, self._signature.bind(shapes), self._binary.results)
        if len(self._plans) >= _MAX_PLANS:
            self._plans.clear()
        self._plans[shapes] = plan
        return plan

    def _plan(self, entry: Entry, values: Mapping[Symbol, Size], results: Sequence[Spec]) -> _Plan:
        scratch_offset = TEAM_HEADER_BYTES + CACHE_LINE * self._threads
        arena_offset = scratch_offset + self._threads * int(substitute(entry.scratch_bytes, values))
        return _Plan(
            sizes=[int(values[symbol]) for symbol in sorted(values)],
            result_shapes=[tuple(int(substitute(size, values)) for size in spec.shape) for spec in results],
            scratch_offset=scratch_offset,
            arena_offset=arena_offset,
            total_bytes=arena_offset + int(substitute(entry.arena_bytes, values)),
        )

    def _invoke(self, function: Any, entry: Entry, plan: _Plan, arena: Block, addresses: list[int]) -> None:
        count = self._threads if entry.parallel else 1
        fork_join, data = threads.fork_join(self._image, count) if count > 1 else (0, 0)
        base, table = arena.address, ctypes.addressof(self._image.table)
        slots = [0, 0, 0, 0, table, fork_join, data, count, base, base + plan.scratch_offset, base + plan.arena_offset]
        # An empty tensor may have no address, yet a failed index check reads element zero.
        pointers = [address or base for address in addresses]
        context = array("q", [*slots, self._prepared.address, *plan.sizes, *pointers])
        function(context.buffer_info()[0])
        if context[Slot.STATUS]:
            raise InputError(self._explain(context[Slot.STATUS] - 1, context[Slot.OFFENDER], context[Slot.LIMIT]))

    def _explain(self, number: int, offender: int, limit: int) -> str:
        check = self._binary.checks[number]
        specs = self._signature.inputs + self._signature.state
        names = ", ".join(repr(specs[position].name) for position in check.inputs)
        values = f": expected an index into {limit} elements, got {offender}" if check.reports_values else ""
        return f"{f'input {names}: ' if names else ''}{check.message}{values} (at {check.location})"
