"""From the number of a task to its part of the work."""

from collections.abc import Sequence

from confluir.codegen.llvm.builder import Value
from confluir.codegen.llvm.scope import Scope
from confluir.formula import Size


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
