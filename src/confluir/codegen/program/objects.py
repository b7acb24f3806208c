"""Emits each distinct kernel once, and the functions that launch them, and has LLVM compile it all."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from confluir import dtypes
from confluir.codegen.graph.nodes import Node
from confluir.codegen.graph.producers import Measure, PlainLoops, ProviderCall
from confluir.codegen.isa import Isa
from confluir.codegen.kernels.calls import Callee, Callees, emit_steps, function_at
from confluir.codegen.kernels.functions import emit_kernel, launched, tile
from confluir.codegen.kernels.plain import emit as plain
from confluir.codegen.kernels.steps import (
    Kernel,
    Step,
)
from confluir.codegen.llvm.builder import Code, Pointer
from confluir.codegen.llvm.frame import Frame
from confluir.codegen.llvm.scope import Scope
from confluir.codegen.plan.memory import Place, aligned
from confluir.codegen.program.scripts import emit_run_script
from confluir.codegen.program.team import emit_support
from confluir.formula import Size, Symbol, maximum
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

_support: dict[Isa, bytes] = {}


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


def emit_objects(programs: Sequence[Program], symbols: Sequence[Symbol], isa: Isa) -> ObjectCode:
    calls = [inner for program in programs for step in program.steps for inner in step.walk() if inner.is_call]
    distinct = {(step.kernel, step.sizes): step for step in calls}
    names = {key: f"{step.info.kind.split()[0]}_{number}" for number, (key, step) in enumerate(distinct.items())}
    functions = (*(support.symbol for support in Support), *names.values())
    tilings = {step.kernel: tile(step, isa) for step in distinct.values()}
    callees = {key: Callee(slot, tilings[key[0]].tasks) for slot, key in enumerate(distinct, len(Support))}
    checks: list[Check] = []

    shards = [Code(isa) for _ in range(min(worker_count(), 1 + len(distinct) // _KERNELS_PER_WORKER))]
    own = [key for key in distinct if not isinstance(key[0], PlainLoops)]
    for number, key in enumerate(sorted(own, key=names.__getitem__)):
        step = distinct[key]
        emit_kernel(shards[number % len(shards)], names[key], step, tilings[step.kernel], callees, symbols, checks)
    if any(_calls_provider(step) for program in programs for step in program.steps):
        emit_run_script(shards[-1])
    entries = tuple(_emit_program(shards[-1], program, callees, tilings, symbols) for program in programs)
    jobs = [(code.module, _TO_LLVM, code.functions) for code in shards if code.functions]
    if left := {names[key]: step for key, step in distinct.items() if key not in own}:
        jobs.append((plain.emit_plain(left, symbols, checks, isa), plain.TO_LLVM, list(left)))
    for module, _, _ in jobs:
        verify(module, "emit")
        dump("emit", module)
    return ObjectCode((_support_object(isa), *compile_objects(jobs)), functions, entries, tuple(checks))


def _support_object(isa: Isa) -> bytes:
    if isa not in _support:
        code = Code(isa)
        emit_support(code)
        verify(code.module, "emit")
        (_support[isa],) = compile_objects([(code.module, _TO_LLVM, code.functions)])
    return _support[isa]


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
            with code.function(part, [Pointer], exported=False) as (context,):
                emit_part(context, steps[start : start + _STEPS_PER_FUNCTION])
        if len(parts) == 1:
            return part
        with code.function(name, [Pointer], exported=False) as (context,):
            for part in parts:
                code.call(part, context)
        return name

    def needs_team(steps: Sequence[Step]) -> bool:
        return any(tilings[step.kernel].tasks not in (0, 1) for step in launched(steps))

    # A provider's library has threads of its own, so ours disband while it runs.
    runs = [list(steps) for _, steps in groupby(program.steps, _calls_provider)]
    functions = [emit_run(f"{program.symbol}_steps_{number}", steps) for number, steps in enumerate(runs)]
    used = [tilings[kernel] for kernel in dict.fromkeys(step.kernel for step in program.steps if step.is_call)]
    scratch_bytes = maximum(0, *(aligned(tiles.scratch_bytes) for tiles in used))
    with code.function(program.symbol, [Pointer]) as (context,):
        size = Scope(Frame(code, context, symbols, [])).size(scratch_bytes)
        for function, steps in zip(functions, runs, strict=True):
            if needs_team(steps):
                code.call(function_at(context, Support.START), context, code.address_of(function), size)
            else:
                code.call(function, context)
    return Entry(program.symbol, program.arena_bytes, scratch_bytes, needs_team(program.steps))


def _calls_provider(step: Step) -> bool:
    return isinstance(step.kernel, ProviderCall)
