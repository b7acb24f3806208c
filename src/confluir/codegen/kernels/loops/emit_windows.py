"""Reduces neighbouring windows together, with an accumulator for each."""

from collections.abc import Sequence

from confluir.codegen.kernels.loops.kernel import LoopKernel
from confluir.codegen.kernels.loops.windows import Windows, window_terms
from confluir.codegen.llvm import storage
from confluir.codegen.llvm.builder import Value
from confluir.codegen.llvm.reduction import accumulate, neutral_total
from confluir.codegen.llvm.scope import Scope
from confluir.formula import Symbol, extent


def emit_windows(scope: Scope, kernel: LoopKernel, windows: Windows, span: tuple[Value, Value] | None) -> None:
    """The last two loops. `span` is a part of the outer one, and starts at a multiple of the neighbours."""
    code, (across, along) = scope.code, kernel.loops[-2:]
    length = extent(across)
    start, end = span or (code.word(0), scope.size(length))

    def groups(low: Value, high: Value, count: int) -> None:
        def group(first: Value) -> None:
            these = windows._replace(neighbours=count)
            scope.each(along, lambda at: _emit_group(at, kernel, these, first), width=windows.width)

        code.loop(low, high, count, group)

    whole = end - end % windows.neighbours
    groups(start, whole, windows.neighbours)
    if (left_over := length % windows.neighbours) != 0:
        groups(whole, end, left_over if isinstance(left_over, int) else 1)


def _emit_group(scope: Scope, kernel: LoopKernel, windows: Windows, first: Value) -> None:
    across, reduction = kernel.loops[-2], windows.reduction
    terms = window_terms(reduction, across, windows.neighbours)

    def over(at: Scope, variables: Sequence[Symbol], totals: Sequence[Value]) -> list[Value]:
        if variables:
            return at.each(variables[0], lambda inner, *so_far: over(inner, variables[1:], so_far), totals)
        updated = list(totals)
        for number, term in terms:
            updated[number] = accumulate(at, reduction, term, updated[number])
        return updated

    start = [neutral_total(scope, reduction, windows.width)] * windows.neighbours
    totals = over(scope.inner({across: first}), reduction.variables[:-1], start)
    scope.hoist(kernel.value)
    for number, total in enumerate(totals):
        at = scope.inner({across: first + number})
        at.known[reduction] = storage.rounded(total, reduction.dtype)
        at.store(kernel.destination, at.value(kernel.value), bypasses_cache=kernel.bypasses_cache)
