"""Emits an elimination.

A row of a triangular system's solution, or of Cholesky's factor, is its entries less multiples of the earlier rows. A
group of rows takes those of all earlier groups at once, in registers, and then each row those within the group.
"""

from collections.abc import Sequence
from functools import partial

from confluir.codegen.kernels.elimination.kernel import EliminationKernel, EliminationTiling
from confluir.codegen.kernels.elimination.pivoting import factor_with_pivots
from confluir.codegen.kernels.family import Task
from confluir.codegen.kernels.ordered import each_row
from confluir.codegen.llvm.builder import WORD, Value
from confluir.codegen.llvm.scope import Scope
from confluir.formula import extent


def emit(scope: Scope, kernel: EliminationKernel, tiling: EliminationTiling, task: Task) -> None:
    rows = _Rows(kernel, tiling, scope.size(extent(kernel.row)))

    def one_matrix(at: Scope) -> None:
        if kernel.method == "lu":
            factor_with_pivots(at, kernel, tiling, task.scratch)
        elif kernel.method == "cholesky":
            rows.factor(at)
        else:
            at.each(kernel.column, rows.solve, width=tiling.width)

    if tiling.divides_columns:
        each_row(scope, [*kernel.batch, kernel.column], tiling.chunk, task, rows.solve, tiling.width)
    else:
        each_row(scope, kernel.batch, tiling.chunk, task, one_matrix)


class _Rows:
    def __init__(self, kernel: EliminationKernel, tiling: EliminationTiling, height: Value) -> None:
        self._kernel, self._width, self._group, self._height = kernel, tiling.width, tiling.group, height

    def solve(self, scope: Scope) -> None:
        """For the columns that are in the lanes."""
        kernel = self._kernel

        def solve_row(first: Value, at: Scope) -> None:
            rest = self._finish(first, at.bound[kernel.row], at)
            at.store(kernel.destination, rest if kernel.divisor is None else rest / at.value(kernel.divisor))

        def solve_group(first: Value) -> None:
            self._start(first, first, scope)
            scope.each(kernel.row, partial(solve_row, first), span=self._span(first))

        scope.code.loop(0, self._height, self._group, solve_group)

    def factor(self, scope: Scope) -> None:
        """`done` counts the rows before the first whose pivot is not positive. The later ones are left unscaled."""
        kernel, destination = self._kernel, self._kernel.destination

        def factor_group(first: Value, done: Value) -> list[Value]:
            width, span = self._width, (first & -max(self._width, 1), self._height)

            def factor_row(row: Scope, done: Value) -> list[Value]:
                number = row.bound[kernel.row]
                diagonal = row.inner({kernel.column: number})
                pivot = self._finish(first, done, diagonal)
                root, succeeds = pivot.apply("math.sqrt"), (done == number) & (pivot > 0)
                divisor = succeeds.select(root, 1)
                row.each(
                    kernel.column,
                    lambda at: at.store(destination, self._finish(first, done, at) / divisor),
                    width=width,
                    span=span,
                )
                diagonal.store(destination, succeeds.select(root, pivot))
                return [done + succeeds.convert("extui", WORD)]

            scope.each(kernel.column, partial(self._start, first, done), width=width, span=span)
            return scope.each(kernel.row, factor_row, [done], span=self._span(first))

        scope.code.loop(0, self._height, self._group, factor_group, [scope.code.word(0)])

    def _span(self, first: Value) -> tuple[Value, Value]:
        return first, (first + self._group).minimum(self._height)

    def _start(self, first: Value, count: Value, scope: Scope) -> None:
        """Stores a group's entries, less the terms of the first `count` rows. A short group repeats its last row."""
        kernel = self._kernel
        numbers = [(first + offset).minimum(self._height - 1) for offset in range(self._group)]
        entries = [scope.inner({kernel.row: number}).value(kernel.entry).spread(self._width) for number in numbers]
        for number, rest in zip(numbers, self._less_terms(scope, numbers, entries, first.like(0), count), strict=True):
            scope.inner({kernel.row: number}).store(kernel.destination, rest)

    def _finish(self, first: Value, end: Value, scope: Scope) -> Value:
        """What `_start` has left for a row, less the terms of the rows from `first` to `end`."""
        started = scope.evaluate(self._kernel.destination)
        return self._less_terms(scope, [scope.bound[self._kernel.row]], [started], first, end)[0]

    def _less_terms(
        self, scope: Scope, numbers: Sequence[Value], entries: Sequence[Value], first: Value, end: Value
    ) -> list[Value]:
        terms = self._kernel.terms
        assert terms is not None

        def subtract(at: Scope, *rests: Value) -> list[Value]:
            solved = at.value(terms.solved)
            factors = (at.inner({self._kernel.row: number}).value(terms.factor) for number in numbers)
            pairs = zip(factors, rests, strict=True)
            return [factor.spread(rest.width).apply("arith.negf").multiply_add(solved, rest) for factor, rest in pairs]

        return scope.each(terms.earlier, subtract, entries, span=(first, end))
