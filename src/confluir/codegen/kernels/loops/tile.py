"""Divides a nest of loops into tasks."""

from dataclasses import dataclass

from confluir.codegen.graph.expr import walk
from confluir.codegen.isa import Isa
from confluir.codegen.kernels.family import Tiling
from confluir.codegen.kernels.loops.kernel import LoopKernel
from confluir.codegen.kernels.loops.windows import Windows, sliding_windows
from confluir.codegen.llvm.widths import cost, vector_width
from confluir.dtypes import float32
from confluir.formula import Size, ceildiv, estimate, extent, maximum, product

_TASK_OPS = 1 << 16  # a microsecond or two, which is what handing out a task is worth


@dataclass(frozen=True)
class LoopTiling(Tiling):
    """Each task takes one iteration of the first `level` loops and `chunk` iterations of the next."""

    level: int
    chunk: Size
    width: int
    windows: Windows | None = None


def tile(kernel: LoopKernel, isa: Isa) -> LoopTiling:
    width = vector_width(extent(kernel.vector), kernel.value, isa) if kernel.vector else 1
    if kernel.crosswise:
        width = isa.lanes(float32)
    if not kernel.shared:
        return LoopTiling(level=0, chunk=1, width=1)
    extents = [extent(variable) for variable in kernel.loops]
    works = [_work(kernel, level) for level in range(kernel.shared)]
    deepest = min(kernel.shared - 1, kernel.loops.index(kernel.vector) if kernel.vector else kernel.shared)
    if windows := sliding_windows(kernel, isa):
        width, deepest = windows.width, min(deepest, len(kernel.loops) - 2)
    level = next((level for level in range(deepest) if estimate(works[level]) <= _TASK_OPS), deepest)
    is_tiled = kernel.crosswise and level == len(kernel.loops) - 2
    unit = width if is_tiled or kernel.loops[level] == kernel.vector else 1
    if windows and level == len(kernel.loops) - 2:
        unit = windows.neighbours
    chunk = maximum(_TASK_OPS // maximum(works[level] * unit, 1), 1) * unit
    # Nothing may run for an empty output: what is hoisted out of its loops could read an empty input.
    is_filled = product(1 - maximum(1 - size, 0) for size in extents[level + 1 :])
    tasks = product(extents[:level]) * ceildiv(extents[level], chunk) * is_filled
    return LoopTiling(level, chunk, width, windows, tasks=tasks)


def _work(kernel: LoopKernel, level: int) -> Size:
    """The operations in one iteration of the loop at `level`."""
    inner = kernel.loops[level + 1 :]
    total: Size = 4 * product(map(extent, inner))
    for part in walk(kernel.value):
        repeats = product(extent(v) for v in part.loops if v in inner or v not in kernel.loops)
        total += repeats * cost(part)
    return total
