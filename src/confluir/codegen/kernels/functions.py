"""Each kernel as a function, `kernel(frame, task, scratch)`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from confluir.codegen.isa import Isa
from confluir.codegen.kernels import tiling
from confluir.codegen.kernels.attention.emit import emit_attention
from confluir.codegen.kernels.calls import Callees, emit_region
from confluir.codegen.kernels.contraction.emit import emit_contraction
from confluir.codegen.kernels.loops.emit import emit_loops
from confluir.codegen.kernels.steps import (
    AttentionKernel,
    ContractionKernel,
    Kernel,
    LoopKernel,
    RegionKernel,
    Step,
    WinogradKernel,
)
from confluir.codegen.kernels.winograd.emit import emit_winograd
from confluir.codegen.llvm.builder import Code, Pointer, Value
from confluir.codegen.llvm.frame import Frame
from confluir.codegen.llvm.scope import Scope
from confluir.codegen.plan.memory import bounded
from confluir.formula import Symbol, maximum, product
from confluir.runtime.abi import Check


def tile(step: Step, isa: Isa) -> Any:
    return _tile(step.kernel, isa)


def emit_kernel(
    code: Code, name: str, step: Step, tiles: Any, callees: Callees, symbols: Sequence[Symbol], checks: list[Check]
) -> None:
    with code.function(name, [Pointer, Value, Pointer]) as (words, task, scratch):
        scope = Scope(Frame.of_kernel(code, words, len(step.buffers), step.sizes, symbols, checks))
        _emit_kernel(scope, step.kernel, tiles, callees, task, scratch)


def _tile(kernel: Kernel, isa: Isa) -> Any:
    if isinstance(kernel, RegionKernel):
        steps = [step for body in kernel.bodies for step in body.steps]
        needs = [bounded(_tile(s.kernel, isa).scratch_bytes, kernel.own_symbols, s.info.location) for s in steps]
        counts = kernel.region.counters.values() if kernel.region.kind == "grid" else ()
        tasks = product(maximum(count, 0) for count in counts)
        own = 0 if kernel.leads else kernel.arena_bytes
        return replace(tiling.ONE_TASK, tasks=tasks, scratch_bytes=own + maximum(0, *needs))
    if isinstance(kernel, ContractionKernel):
        return tiling.tile_contraction(kernel, isa)
    if isinstance(kernel, WinogradKernel):
        return tiling.tile_winograd(kernel, isa)
    if isinstance(kernel, AttentionKernel):
        return tiling.tile_attention(kernel, isa)
    return tiling.tile_loops(kernel, isa) if isinstance(kernel, LoopKernel) else tiling.ONE_TASK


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


def launched(steps: Sequence[Step]) -> Iterator[Step]:
    """The steps whose tasks are handed to all threads."""
    for step in steps:
        if isinstance(step.kernel, RegionKernel) and step.kernel.leads:
            yield from (inner for body in step.kernel.bodies for inner in launched(body.steps))
        elif step.is_call:
            yield step
