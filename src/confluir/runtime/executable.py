"""A compiled program that can be called like its source."""

import ctypes
import os
import sys
from array import array
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from confluir.errors import InputError
from confluir.formula import Size, Symbol, substitute
from confluir.runtime import artifact, host, updates
from confluir.runtime.abi import Binary, Slot
from confluir.runtime.arrays import NUMPY, TORCH, Arrays, framework_of
from confluir.runtime.artifact import Artifact
from confluir.runtime.files import checked_destination
from confluir.runtime.loader import Image
from confluir.runtime.locks import fork_safe_lock
from confluir.runtime.memory import ArenaPool, Block
from confluir.runtime.plans import Plan, Plans, Shapes
from confluir.runtime.report import Report
from confluir.runtime.shortcut import MISSED, Shortcut, is_simple, shortcut
from confluir.runtime.signature import Signature, Spec
from confluir.runtime.threads import fork_join

if TYPE_CHECKING:
    from confluir.offload.binding import Lease, Offload

# Given a result's number and shape, returns the address to write it to.
Allocate = Callable[[int, tuple[int, ...]], int]
_EntryPoint = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Executable:
    """Native code with its prepared weights. Calls may overlap; if the program has state, they take turns."""

    _source_files: tuple[str, ...] = ()  # which `save` must not replace

    def __init__(
        self,
        binary: Binary,
        signature: Signature,
        weights: Sequence[np.ndarray] | Block,  # the second if they have been prepared already
        state: Sequence[np.ndarray],
        example_sizes: Mapping[Symbol, Size],
        threads: int | None,
        offload: "Offload | None" = None,
    ) -> None:
        self._binary, self._signature, self._example_sizes, self._offload = binary, signature, example_sizes, offload
        self._requested_threads, self._threads = threads, host.thread_count(threads)
        self._state = [np.array(tensor, order="C") for tensor in state]
        self._plans = Plans(binary, signature, self._threads)
        self._shortcut: Shortcut | None = None
        self._is_simple = is_simple(signature, binary)
        self._latest: tuple[Plan | None, Arrays, int] = None, NUMPY, 0  # with how often they have come again
        self._arenas = [ArenaPool() for _ in range(1 + len(binary.stages))]
        self._state_lock = fork_safe_lock() if self._state else nullcontext()
        arena_bytes = int(substitute(binary.run.arena_bytes, example_sizes))
        self.report = Report(list(binary.kernels), arena_bytes, binary.prepared_bytes)

        self._image = Image(binary.objects, binary.functions)
        entries = [binary.prepare, binary.run, *(stage.entry for stage in binary.stages)]
        self._entry_points = {entry.symbol: _EntryPoint(self._image.address(entry.symbol)) for entry in entries}
        if isinstance(weights, Block):
            self._prepared = weights
        elif binary.preparer is not None:
            self._prepared = Executable(binary.preparer, signature, weights, (), example_sizes, threads)._prepared
        else:
            self._prepared = Block(binary.prepared_bytes)
            plan = self._plans.preparation()
            self._invoke(plan, Block(plan.total_bytes), list(map(NUMPY.address, weights)))
        self._binding = None
        if offload is not None:
            self.report.offloaded.extend(offload.regions[site.region] for site in binary.sites)
            self.report.declined.extend(offload.declined)
            if binary.sites and binary.features <= host.cpu_flags():
                self._binding = offload.bind(binary, self._image, self._prepared, signature.symbols, self._threads)
                self._binding.warm_up(example_sizes)

    @staticmethod
    def of(saved: Artifact, threads: int | None, offload: "Offload | None") -> "Executable":
        prepared = Block.holding(saved.prepared)
        offload = offload and replace(offload, regions=saved.regions, declined=saved.declined)
        return Executable(saved.binary, saved.signature, prepared, saved.state, saved.example_sizes, threads, offload)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one `.cfl` file, with the code, the weights and the state as it is now, for `confluir.load`."""
        artifact.save(self._artifact(), checked_destination(path, self._source_files))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (artifact.pickled(self._artifact()), self._requested_threads, self._offload)

    def _artifact(self) -> Artifact:
        with self._state_lock:
            state = tuple(map(np.array, self._state))
        binary, signature = replace(self._binary, preparer=None), self._signature
        saved = Artifact(
            binary, signature, tuple(signature.symbols), self._example_sizes, self._prepared.contents, state
        )
        if (offload := self._offload) is None:
            return saved
        return replace(saved, provider=offload.text, regions=tuple(offload.regions), declined=tuple(offload.declined))

    def __repr__(self) -> str:
        inputs = ", ".join(map(str, self._signature.inputs))
        return f"<confluir.Executable({inputs}), kernels={len(self.report.kernels)}, threads={self._threads}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._shortcut is not None and (result := self._shortcut(args, kwargs)) is not MISSED:
            return result
        if not self._state:
            return self._call(args, kwargs)
        with self._state_lock:
            return self._call(args, kwargs)

    def with_weights(self, weights: Sequence[np.ndarray]) -> "Executable":
        """The same code and working memory, for other weights of the same shapes and dtypes."""
        threads, offload = self._requested_threads, self._offload
        other = Executable(self._binary, self._signature, weights, self._state, self._example_sizes, threads, offload)
        other._arenas = self._arenas
        return other

    def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        signature = self._signature
        leaves = signature.flatten(args, kwargs)
        arrays, dense, addresses, shapes = self._accept(leaves)
        plan = self._plans[shapes, ()]
        if signature.updates:
            updates.check(signature, leaves, dense, addresses)
        specs, in_place = self._binary.results, self._binary.in_place
        results: list[Any] = [None] * len(specs)

        def allocate(number: int, shape: tuple[int, ...]) -> int:
            if number in in_place:
                return 0
            results[number] = arrays.empty(shape, specs[number].dtype)
            return arrays.address(results[number])

        self._execute(plan, addresses + list(map(NUMPY.address, self._state)), allocate)

        if self._is_simple:
            repeats = self._latest[2] + 1 if self._latest[0] is plan and self._latest[1] is arrays else 0
            self._latest = plan, arrays, repeats
            if repeats == 1:
                self._shortcut = self._shortcut_for(plan, arrays, results)
        if signature.updates:  # only now, so that a failed call changes nothing
            updates.write_back(signature, leaves + self._state, dense + self._state, results, arrays)
        for number in signature.numbers:
            results[number] = results[number].item()
        return signature.unflatten(iter(results[len(signature.updates) :]), args, kwargs)

    @property
    def results(self) -> tuple[Spec, ...]:
        return self._binary.results

    def accepts(self, shapes: Shapes) -> bool:
        try:
            return self._plans[shapes, ()] is not None
        except InputError:
            return False

    def run_in_place(self, addresses: list[int], shapes: Shapes, allocate: Allocate = lambda *_: 0) -> None:
        """For a caller who vouches for the memory, and supplies that of the results. `shapes` are as `Spec.sizes`."""
        self._execute(self._plans[shapes, ()], addresses, allocate)

    def _execute(self, plan: Plan, arguments: list[int], allocate: Allocate, lease: "Lease | None" = None) -> None:
        if self._binding is not None and lease is None:
            return self._binding.run(plan.sizes, self._execute, plan, arguments, allocate)
        if self._binary.stages:
            return self._execute_in_stages(plan, arguments, allocate, lease)
        addresses = arguments + [allocate(*result) for result in plan.results]
        arena = self._arenas[0].take(plan.total_bytes)
        try:
            self._invoke(plan, arena, addresses, lease)
        finally:
            self._arenas[0].give_back(arena)

    def _execute_in_stages(self, plan: Plan, arguments: list[int], allocate: Allocate, lease: "Lease | None") -> None:
        results, bases = [0] * len(self._binary.results), [0] * len(self._arenas)
        with ExitStack() as stack:
            for number, pool in enumerate(self._arenas):
                for result, shape in plan.results:
                    results[result] = allocate(result, shape)
                stack.callback(pool.give_back, arena := pool.take(plan.total_bytes))
                bases[number] = arena.address + plan.arena_offset
                measured = self._invoke(plan, arena, arguments + results + bases, lease)
                if number < len(self._binary.stages):
                    plan = self._plans[plan.shapes, (*plan.measured, measured)]

    def _accept(self, leaves: list[Any]) -> tuple[Arrays, list[Any], list[int], Shapes]:
        chosen: Arrays | None = None
        dense, addresses, shapes = [], [], []
        for value, spec in zip(leaves, self._signature.inputs, strict=True):
            if spec.number is not None:
                if isinstance(value, bool) or not isinstance(value, int | np.integer):
                    raise InputError(f"input {spec.name!r}: expected an int, got {type(value).__name__}")
                if value >= 1 << 63:
                    raise InputError(f"input {spec.name!r}: expected an int of at most 63 bits, got {value}")
                dense.append(value)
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

    def _shortcut_for(self, plan: Plan, arrays: Arrays, results: list[Any]) -> Shortcut | None:
        context = self._context(plan, 0, [0] * (len(plan.shapes) + len(results)))
        image, threads, is_parallel = self._image, self._threads, context[Slot.THREADS] > 1
        entry_point, binding = self._entry_points[plan.entry.symbol], self._binding

        def launch(words: "array[int]") -> None:
            if is_parallel:  # the pool is another after a fork
                words[Slot.FORK_JOIN], words[Slot.FORK_JOIN_DATA] = fork_join(image, threads)
            entry_point(words.buffer_info()[0])

        def launch_with(words: "array[int]", lease: "Lease") -> None:
            words[Slot.SCRIPTS], words[Slot.PROVIDER_MEMORY] = lease.table.address, lease.memory
            launch(words)
            if words[Slot.STATUS] < 0:
                raise lease.table.failure(words)

        chosen = launch if binding is None else partial(binding.run, plan.sizes, launch_with)
        return shortcut(self._signature, arrays, plan, results, context, self._arenas[0], chosen)

    def _context(self, plan: Plan, base: int, addresses: list[int], lease: "Lease | None" = None) -> "array[int]":
        count = self._threads if plan.entry.parallel else 1
        team, data = fork_join(self._image, count) if count > 1 else (0, 0)
        table = ctypes.addressof(self._image.table)
        slots = [0, 0, 0, 0, table, team, data, count, base, base + plan.scratch_offset, base + plan.arena_offset]
        slots += [self._prepared.address, 0, *((lease.table.address, lease.memory) if lease else (0, 0))]
        # An empty tensor may have no address, yet a failed index check reads element zero.
        return array("q", [*slots, *plan.sizes, *[address or base for address in addresses]])

    def _invoke(self, plan: Plan, arena: Block, addresses: list[int], lease: "Lease | None" = None) -> int:
        """Returns the size that the entry point measured, if any."""
        context = self._context(plan, arena.address, addresses, lease)
        self._entry_points[plan.entry.symbol](context.buffer_info()[0])
        if context[Slot.STATUS] < 0 and lease:
            raise lease.table.failure(context)
        if context[Slot.STATUS]:
            raise InputError(self._explain(context[Slot.STATUS] - 1, context[Slot.OFFENDER], context[Slot.LIMIT]))
        return context[Slot.MEASURED]

    def _explain(self, number: int, offender: int, limit: int) -> str:
        check = self._binary.checks[number]
        specs = self._signature.inputs + self._signature.state
        names = ", ".join(repr(specs[position].name) for position in check.inputs)
        values = f": expected an index into {limit} elements, got {offender}" if check.reports_values else ""
        return f"{f'input {names}: ' if names else ''}{check.message}{values} (at {check.location})"


def _unpickled(data: artifact.Pickled, threads: int | None, offload: "Offload | None") -> Executable:
    return Executable.of(artifact.unpickled(data), threads, offload)
