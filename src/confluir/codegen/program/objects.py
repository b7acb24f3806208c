"""Emits each distinct kernel once, and the entry points that launch them, and has LLVM compile it all."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from torch_mlir import ir

from confluir import progress
from confluir.codegen.graph.producers import PlainLoops
from confluir.codegen.isa import Isa
from confluir.codegen.kernels.calls import Callee
from confluir.codegen.kernels.functions import emit_kernel, launched, tile
from confluir.codegen.kernels.plain import emit as plain
from confluir.codegen.kernels.steps import Step
from confluir.codegen.llvm.builder import Code
from confluir.codegen.plan.memory import aligned
from confluir.codegen.program.plan import emit_plan
from confluir.codegen.program.polling import emit_poll
from confluir.codegen.program.pool import emit_pool
from confluir.codegen.program.routines import Routine, Stage
from confluir.codegen.program.run import calls_provider, emit_run
from confluir.codegen.program.scripts import emit_run_script
from confluir.codegen.program.team import emit_team
from confluir.formula import Size, Symbol, maximum
from confluir.ir.context import verify
from confluir.ir.dumps import dump
from confluir.ir.passes import compile_objects
from confluir.runtime.abi import SYMBOL_PREFIX, Binary, Check

TO_LLVM = [
    "arith-expand,convert-scf-to-cf,convert-vector-to-llvm,convert-math-to-llvm",
    "convert-to-llvm,reconcile-unrealized-casts",
]
_EFFORT_PER_MODULE = 2000  # about a quarter of a second for LLVM

_Job = tuple[ir.Module, Sequence[str], Sequence[str]]  # with its passes and its functions
_support_objects: dict[Isa, bytes] = {}  # the threads' code, which every executable has


def emit_binary(routines: Sequence[Routine], sizes: tuple[Symbol, ...], prepared_bytes: int, isa: Isa) -> Binary:
    """The entry points share their kernels and the prepared weights."""
    calls = [inner for routine in routines for step in routine.steps for inner in step.walk() if inner.is_call]
    distinct = {(step.kernel, step.sizes): step for step in calls}
    tilings = {step.kernel: tile(step, isa) for step in distinct.values()}
    callees = {
        key: Callee(f"{SYMBOL_PREFIX}{step.info.kind.split()[0]}_{number}", tiling.tasks, tiling.stream)
        for number, (key, step) in enumerate(distinct.items())
        for tiling in [tilings[step.kernel]]
    }
    steps = {callees[key].symbol: step for key, step in distinct.items()}
    plain_steps = {name: step for name, step in steps.items() if isinstance(step.kernel, PlainLoops)}
    checks, messages = list[Check](), list[str]()

    def needs_team(steps: Sequence[Step]) -> bool:
        return any(tilings[step.kernel].tasks not in (0, 1) for step in launched(steps))

    def scratch_bytes(stage: Stage) -> Size:
        kernels = dict.fromkeys(step.kernel for step in stage.steps if step.is_call)
        return maximum(0, *(aligned(tilings[kernel].scratch_bytes) for kernel in kernels))

    def parts() -> Iterator[Callable[[Code], None]]:
        """The longest come first, so that the workers finish together."""
        for routine in routines:
            yield partial(emit_run, routine=routine, sizes=sizes, callees=callees, checks=checks, needs_team=needs_team)
        if any(calls_provider(step) for routine in routines for step in routine.steps):
            yield emit_run_script
        for name in progress.counted(sorted(steps.keys() - plain_steps.keys())):
            step, tiling = steps[name], tilings[steps[name].kernel]
            yield partial(
                emit_kernel, name=name, step=step, tiles=tiling, callees=callees, symbols=sizes, checks=checks
            )
        arguments = [spec for routine in routines for spec in routine.arguments]
        messages.extend(check.as_message(arguments) for check in checks)
        for routine in routines:
            scratch = list(map(scratch_bytes, routine.stages))
            yield partial(emit_plan, routine=routine, sizes=sizes, scratch_bytes=scratch, messages=messages)

    def jobs() -> Iterator[_Job]:
        progress.stage("emitting kernels")
        if support is None:
            yield _support_job(isa)
        if plain_steps:
            yield _finished(plain.emit_plain(plain_steps, sizes, checks, isa), plain.TO_LLVM, list(plain_steps))
        yield from _in_modules(parts(), isa)
        progress.stage("compiling with LLVM")

    support = _support_objects.get(isa)
    objects = (*filter(None, [support]), *compile_objects(jobs(), isa.architecture))
    _support_objects[isa] = objects[0]
    entries = {routine.name: routine.as_entry(parallel=needs_team(routine.steps)) for routine in routines}
    return Binary(objects, isa.features, entries, sizes, prepared_bytes, tuple(messages), isa.name, isa.architecture)


def _in_modules(parts: Iterable[Callable[[Code], None]], isa: Isa) -> Iterator[_Job]:
    """Each is handed on once it is worth a worker's while."""
    code = Code(isa)
    for emit in parts:
        if code.effort >= _EFFORT_PER_MODULE:
            yield _finished(code.module, TO_LLVM, code.functions)
            code = Code(isa)
        emit(code)
    yield _finished(code.module, TO_LLVM, code.functions)


def _finished(module: ir.Module, passes: Sequence[str], functions: Sequence[str]) -> _Job:
    verify(module, "emit")
    dump("emit", module)
    return module, passes, functions


def _support_job(isa: Isa) -> _Job:
    code = Code(isa)
    emit_poll(code)
    emit_team(code)
    emit_pool(code)
    verify(code.module, "emit")
    return code.module, TO_LLVM, code.functions
