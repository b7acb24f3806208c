"""Emits LU with partial pivoting. The matrix lies in scratch memory column by column, and the lanes go down those."""

from collections.abc import Callable
from functools import partial

from confluir.codegen.kernels.elimination.kernel import EliminationKernel, EliminationTiling
from confluir.codegen.llvm.builder import WORD, Pointer, Value
from confluir.codegen.llvm.scope import Scope
from confluir.dtypes import float64
from confluir.formula import extent
from confluir.lowering.linalg.kernel_calls import ROUNDING


def factor_with_pivots(scope: Scope, kernel: EliminationKernel, tiling: EliminationTiling, scratch: Pointer) -> None:
    code, width, stride = scope.code, tiling.width, scope.size(tiling.stride)
    height, length = scope.size(extent(kernel.row)), scope.size(extent(kernel.column))
    loop = partial(code.loop, unrolled=tiling.is_unrolled)

    def column(number: Value) -> Pointer:
        return scratch.of(float64) + number * stride

    def each_entry(body: Callable[[Scope, Pointer], None]) -> None:
        def visit(i: Value, j: Value) -> None:
            body(scope.inner({kernel.row: i, kernel.column: j}), column(j) + i)

        loop(0, height, 1, lambda i: loop(0, length, 1, partial(visit, i)))

    def step(k: Value) -> None:
        def update_below(entries: Pointer, new: Callable[[Value, Value], Value]) -> None:
            """From an entry and the one beside it in column `k`. The last vector runs into the padding."""
            loop(
                k + 1,
                height,
                width or 1,
                lambda i: (entries + i).store(new((entries + i).load(width), (column(k) + i).load(width))),
            )

        def eliminate(j: Value) -> None:
            top = (column(j) + k).load()
            update_below(column(j), lambda entry, factor: _difference(entry, factor * top))

        _, best = loop(k, height, 1, partial(_keep_largest, column(k)), [code.word(0), k])
        assert kernel.pivot is not None
        scope.inner({kernel.row: k}).store(kernel.pivot, (best + 1).convert("sitofp", float64))
        loop(0, length, 1, lambda j: _swap(column(j) + k, column(j) + best))
        pivot = (column(k) + k).load()
        update_below(column(k), lambda entry, _: entry / (pivot == 0).select(1, pivot))
        loop(k + 1, length, 1, eliminate)

    if width:  # what happens to lie in the padding could be denormal, and slow
        loop(0, length, 1, lambda j: (column(j) + height).store(code.constant(0, float64, width)))
    each_entry(lambda at, place: place.store(at.value(kernel.entry)))
    loop(0, height.minimum(length), 1, step)
    each_entry(lambda at, place: at.store(kernel.destination, place.load()))


def _keep_largest(column: Pointer, place: Value, most: Value, best: Value) -> list[Value]:
    """The largest magnitude so far, and its first place. As an integer, that of NaN is above all others."""
    size = (column.of(WORD) + place).load() & int(WORD.highest)
    return [most.maximum(size), (most < size).select(place, best)]


def _swap(a: Pointer, b: Pointer) -> None:
    old_a, old_b = a.load(), b.load()
    a.store(old_b)
    b.store(old_a)


def _difference(a: Value, b: Value) -> Value:
    rest = a - b
    return (rest.apply("math.absf") < a.apply("math.absf") * ROUNDING).select(0, rest)
