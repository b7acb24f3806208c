"""Emits each distinct kernel once, and the functions that launch them, and has LLVM compile it all."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from confluir import dtypes
from confluir.codegen import tiling
from confluir.codegen.emit import plain
from confluir.codegen.emit.attention import emit_attention
from confluir.codegen.emit.code import Code, Pointer, Value
from confluir.codegen.emit.contraction import emit_contraction
from confluir.codegen.emit.frame import KERNEL_PARAMETERS, Frame
from confluir.codegen.emit.loops import emit_loops
from confluir.codegen.emit.scope import Scope
from confluir.codegen.emit.scripts import emit_run_script
from confluir.codegen.emit.steps import Callee, Callees, emit_region, emit_steps, function_at
from confluir.codegen.emit.team import emit_support
from confluir.codegen.emit.winograd import emit_winograd
from confluir.codegen.graph import Node, PlainLoops, ProviderCall
from confluir.codegen.kernels import (
    AttentionKernel,
    ContractionKernel,
    Kernel,
    LoopKernel,
    RegionKernel,
    Step,
    WinogradKernel,
)
from confluir.codegen.memory import Place, aligned, bounded
from confluir.codegen.regions import Measure
from confluir.codegen.target import Target
from confluir.formula import Size, Symbol, maximum, product
from confluir.ir.context import verify
from confluir.ir.dumps import dump
from confluir.ir.passes import compile_objects, worker_count
from confluir.runtime.abi import Check, Entry, Slot, Support

_TO_LLVM = [
    "arith-expand,convert-scf-to-cf,convert-vector-to-llvm,convert-math-to-llvm",
    "convert-to-llvm,reconcile-unrealized-casts",
]
_STEPS_PER_FUNCTION = 48  # LLVM's time grows faster than a function's length
_KERNELS_PER_WORKER = 4

_support: dict[Target, bytes] = {}


@dataclass(frozen=True)
class Program:
    symbol: str
    steps: Sequence[Step]
    places: Mapping[Node, Place]
    arena_bytes: Size


@dataclass(frozen=True)
class ObjectCode:
    objects: tuple[bytes, ...]
    functions: tuple[str, ...]
    entries: tuple[Entry, ...]
    checks: tuple[Check, ...]


def emit_objects(programs: Sequence[Program], symbols: Sequence[Symbol], target: Target) -> ObjectCode:
    calls = [inner for program in programs for step in program.steps for inner in step.walk() if inner.is_call]
    distinct = {(step.kernel, step.sizes): step for step in calls}
    names = {key: f"{step.info.kind.split()[0]}_{number}" for number, (key, step) in enumerate(distinct.items())}
    functions = (*(support.symbol for support in Support), *names.values())
    tilings = {kernel: _tile(kernel, target) for kernel, _ in distinct}
    callees = {key: Callee(slot, tilings[key[0]].tasks) for slot, key in enumerate(distinct, len(Support))}
    checks: list[Check] = []

    shards = [Code(target) for _ in range(min(worker_count(), 1 + len(distinct) // _KERNELS_PER_WORKER))]
    own = [key for key in distinct if not isinstance(key[0], PlainLoops)]
    for number, key in enumerate(sorted(own, key=names.__getitem__)):
        code, step = shards[number % len(shards)], distinct[key]
        with code.function(names[key], KERNEL_PARAMETERS) as (words, task, scratch):
            scope = Scope(Frame.of_kernel(code, words, step, symbols, checks))
            _emit_kernel(scope, step.kernel, tilings[step.kernel], callees, task, scratch)
    if any(_calls_provider(step) for program in programs for step in program.steps):
        emit_run_script(shards[-1])
    entries = tuple(_emit_program(shards[-1], program, callees, tilings, symbols) for program in programs)
    jobs = [(code.module, _TO_LLVM, code.functions) for code in shards if code.functions]
    if left := {names[key]: step for key, step in distinct.items() if key not in own}:
        jobs.append((plain.emit_plain(left, symbols, checks, target), plain.TO_LLVM, list(left)))
    for module, _, _ in jobs:
        verify(module, "emit")
        dump("emit", module)
    return ObjectCode((_support_object(target), *compile_objects(jobs)), functions, entries, tuple(checks))


def _support_object(target: Target) -> bytes:
    if target not in _support:
        code = Code(target)
        emit_support(code)
        verify(code.module, "emit")
        (_support[target],) = compile_objects([(code.module, _TO_LLVM, code.functions)])
    return _support[target]


def _tile(kernel: Kernel, target: Target) -> Any:
    if isinstance(kernel, RegionKernel):
        steps = [step for body in kernel.bodies for step in body.steps]
        needs = [bounded(_tile(s.kernel, target).scratch_bytes, kernel.own_symbols, s.info.location) for s in steps]
        counts = kernel.region.counters.values() if kernel.region.kind == "grid" else ()
        tasks = product(maximum(count, 0) for count in counts)
        own = 0 if kernel.leads else kernel.arena_bytes
        return replace(tiling.ONE_TASK, tasks=tasks, scratch_bytes=own + maximum(0, *needs))
    if isinstance(kernel, ContractionKernel):
        return tiling.tile_contraction(kernel, target)
    if isinstance(kernel, WinogradKernel):
        return tiling.tile_winograd(kernel, target)
    if isinstance(kernel, AttentionKernel):
        return tiling.tile_attention(kernel, target)
    return tiling.tile_loops(kernel, target) if isinstance(kernel, LoopKernel) else tiling.ONE_TASK


def _emit_kernel(scope: Scope, kernel: Kernel, tiles: Any, callees: Callees, task: Value, scratch: Pointer) -> None:
    if isinstance(kernel, RegionKernel):
        emit_region(scope, kernel, callees, task, scratch)
    elif isinstance(kernel, ContractionKernel):
        emit_contraction(scope, kernel, tiles, task, scratch)
    elif isinstance(kernel, WinogradKernel):
        emit_winograd(scope, kernel, tiles, task, scratch)
    elif isinstance(kernel, AttentionKernel):
        emit_attention(scope, kernel, tiles, task, scratch)
    elif isinstance(kernel, LoopKernel):
        emit_loops(scope, kernel, tiles, task)


def _emit_program(
    code: Code, program: Program, callees: Callees, tilings: Mapping[Kernel, Any], symbols: Sequence[Symbol]
) -> Entry:
    def emit_part(context: Pointer, steps: Sequence[Step]) -> None:
        scope = Scope(Frame(code, context, symbols, []))

        def address(node: Node) -> Pointer:
            base, offset = program.places[node]
            return (context + base).load_pointer(dtypes.int8) + scope.size(offset)

        emit_steps(scope, steps, callees, address)
        if isinstance(steps[-1].kernel, Measure):
            (context + Slot.MEASURED).store(scope.bound[steps[-1].kernel.symbol])

    def emit_run(name: str, steps: Sequence[Step]) -> str:
        parts = {f"{name}_from_{start}": start for start in range(0, len(steps), _STEPS_PER_FUNCTION)}
        for part, start in parts.items():
            with code.function(part, "p", exported=False) as (context,):
                emit_part(context, steps[start : start + _STEPS_PER_FUNCTION])
        if len(parts) == 1:
            return part
        with code.function(name, "p", exported=False) as (context,):
            for part in parts:
                code.call(part, context)
        return name

    def needs_team(steps: Sequence[Step]) -> bool:
        return any(tilings[step.kernel].tasks not in (0, 1) for step in _launched(steps))

    # A provider's library has threads of its own, so ours disband while it runs.
    runs = [list(steps) for _, steps in groupby(program.steps, _calls_provider)]
    functions = [emit_run(f"{program.symbol}_steps_{number}", steps) for number, steps in enumerate(runs)]
    used = [tilings[kernel] for kernel in dict.fromkeys(step.kernel for step in program.steps if step.is_call)]
    scratch_bytes = maximum(0, *(aligned(tiles.scratch_bytes) for tiles in used))
    with code.function(program.symbol, "p") as (context,):
        size = Scope(Frame(code, context, symbols, [])).size(scratch_bytes)
        for function, steps in zip(functions, runs, strict=True):
            if needs_team(steps):
                code.call(function_at(context, Support.START), context, code.address_of(function), size)
            else:
                code.call(function, context)
    return Entry(program.symbol, program.arena_bytes, scratch_bytes, needs_team(program.steps))


def _calls_provider(step: Step) -> bool:
    return isinstance(step.kernel, ProviderCall)


def _launched(steps: Sequence[Step]) -> Iterator[Step]:
    """The steps whose tasks are handed to all threads."""
    for step in steps:
        if isinstance(step.kernel, RegionKernel) and step.kernel.leads:
            yield from (inner for body in step.kernel.bodies for inner in _launched(body.steps))
        elif step.is_call:
            yield step
