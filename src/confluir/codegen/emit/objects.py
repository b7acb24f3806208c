"""Emits each distinct kernel once, and the functions that launch them, and has LLVM compile it all."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from confluir import dtypes
from confluir.codegen import tiling
from confluir.codegen.emit import plain
from confluir.codegen.emit.attention import emit_attention
from confluir.codegen.emit.code import WORD, Code, Pointer
from confluir.codegen.emit.contraction import emit_contraction
from confluir.codegen.emit.frame import KERNEL_PARAMETERS, Frame
from confluir.codegen.emit.loops import emit_loops
from confluir.codegen.emit.scope import Scope
from confluir.codegen.emit.team import emit_support
from confluir.codegen.graph import Node, PlainLoops
from confluir.codegen.kernels import AttentionKernel, ContractionKernel, Kernel, LoopKernel, Step
from confluir.codegen.memory import Place, aligned
from confluir.codegen.target import Target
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
    distinct = {step.kernel: step for program in programs for step in program.steps}
    names = {kernel: f"{step.info.kind.split()[0]}_{number}" for number, (kernel, step) in enumerate(distinct.items())}
    tilings = {kernel: _tile(kernel, target) for kernel in distinct}
    functions = (*(support.symbol for support in Support), *names.values())
    slots = {kernel: number for number, kernel in enumerate(distinct, len(Support))}
    checks: list[Check] = []

    shards = [Code(target) for _ in range(min(worker_count(), 1 + len(distinct) // _KERNELS_PER_WORKER))]
    own = [step for kernel, step in distinct.items() if not isinstance(kernel, PlainLoops)]
    for number, step in enumerate(sorted(own, key=lambda step: step.info.kind)):
        _emit_kernel(shards[number % len(shards)], names[step.kernel], step, tilings[step.kernel], symbols, checks)
    entries = tuple(_emit_program(shards[-1], program, slots, tilings, symbols) for program in programs)
    jobs = [(code.module, _TO_LLVM, code.functions) for code in shards if code.functions]
    if left := {names[kernel]: kernel for kernel in distinct if isinstance(kernel, PlainLoops)}:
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
    if isinstance(kernel, ContractionKernel):
        return tiling.tile_contraction(kernel, target)
    if isinstance(kernel, AttentionKernel):
        return tiling.tile_attention(kernel, target)
    return tiling.tile_loops(kernel, target) if isinstance(kernel, LoopKernel) else tiling.ONE_TASK


def _emit_kernel(code: Code, name: str, step: Step, tiles: Any, symbols: Sequence[Symbol], checks: list[Check]) -> None:
    with code.function(name, KERNEL_PARAMETERS) as (words, task, scratch):
        scope = Scope(Frame.of_kernel(code, words, len(step.buffers), symbols, checks))
        if isinstance(step.kernel, ContractionKernel):
            emit_contraction(scope, step.kernel, tiles, task, scratch)
        elif isinstance(step.kernel, AttentionKernel):
            emit_attention(scope, step.kernel, tiles, task, scratch)
        elif isinstance(step.kernel, LoopKernel):
            emit_loops(scope, step.kernel, tiles, task)


def _emit_program(
    code: Code, program: Program, slots: Mapping[Kernel, int], tilings: Mapping[Kernel, Any], symbols: Sequence[Symbol]
) -> Entry:
    def function_at(context: Pointer, slot: int) -> Pointer:
        return ((context + Slot.FUNCTIONS).load_pointer() + slot).load_pointer()

    parts = []
    for start in range(0, len(program.steps), _STEPS_PER_FUNCTION):
        steps = program.steps[start : start + _STEPS_PER_FUNCTION]
        parts.append(f"{program.symbol}_from_{start}")
        with code.function(parts[-1], "p", exported=False) as (context,):
            scope = Scope(Frame(code, context, symbols, []))
            words = code.stack(1 + max(len(step.buffers) for step in steps), WORD)
            words.store_pointer(context)
            for step in steps:
                for position, node in enumerate(step.buffers, 1):
                    base, offset = program.places[node]
                    (words + position).store_pointer((context + base).load_pointer(dtypes.int8) + scope.size(offset))
                kernel, tasks = function_at(context, slots[step.kernel]), scope.size(tilings[step.kernel].tasks)
                code.call(function_at(context, Support.LAUNCH), context, kernel, words, tasks)

    with code.function(f"{program.symbol}_steps", "p", exported=False) as (context,):
        for part in parts:
            code.call(part, context)

    used = [tilings[kernel] for kernel in dict.fromkeys(step.kernel for step in program.steps)]
    scratch_bytes = maximum(0, *(aligned(tiles.scratch_bytes) for tiles in used))
    with code.function(program.symbol, "p") as (context,):
        size = Scope(Frame(code, context, symbols, [])).size(scratch_bytes)
        code.call(function_at(context, Support.START), context, code.address_of(f"{program.symbol}_steps"), size)
    return Entry(program.symbol, program.arena_bytes, scratch_bytes, any(tiles.tasks not in (0, 1) for tiles in used))
