"""The emitter for elementwise ops, gathers, copies, reductions, pooling and normalizations."""

from collections.abc import Sequence

from confluir.codegen.emit.code import Value
from confluir.codegen.emit.scope import Scope
from confluir.codegen.emit.transpose import emit_tiles
from confluir.codegen.kernels import LoopKernel
from confluir.codegen.tiling import LoopTiling
from confluir.formula import Size, ceildiv, extent


def coordinates(scope: Scope, task: Value, grid: Sequence[Size]) -> list[Value]:
    """Where in the grid a task lies; the last coordinate changes fastest."""
    found = []
    for size in reversed(grid[1:]):
        found.append(task % scope.size(size))
        task = task / scope.size(size)
    return [task, *reversed(found)]


def share(scope: Scope, number: Value, length: Size, total: Size) -> tuple[Value, Value]:
    """The start and end of piece `number`, where each is `length` long."""
    start = number * scope.size(length)
    return start, (start + scope.size(length)).minimum(scope.size(total))


def emit_loops(scope: Scope, kernel: LoopKernel, tiling: LoopTiling, task: Value) -> None:
    def nest(at: Scope, level: int, span: tuple[Value, Value] | None = None) -> None:
        if level == len(kernel.loops):
            at.store(kernel.destination, at.value(kernel.value))
            return
        at.hoist(kernel.value)
        if kernel.crosswise and level == len(kernel.loops) - 2:
            emit_tiles(at, kernel, tiling.width, span)
            return
        width = tiling.width if kernel.loops[level] == kernel.vector else 0
        at.each(kernel.loops[level], lambda inner: nest(inner, level + 1), width=width, span=span)

    if tiling.tasks == 1:
        nest(scope, 0)
        return
    outer, divided = kernel.loops[: tiling.level], extent(kernel.loops[tiling.level])
    *positions, piece = coordinates(scope, task, [*map(extent, outer), ceildiv(divided, tiling.chunk)])
    nest(
        scope.inner(dict(zip(outer, positions, strict=True))), tiling.level, share(scope, piece, tiling.chunk, divided)
    )
