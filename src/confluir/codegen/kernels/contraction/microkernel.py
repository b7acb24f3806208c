"""The innermost loop of every contraction: a tile of accumulators that stays in registers."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple

from confluir.codegen.graph.contractions import SUM
from confluir.codegen.graph.rewriting import moved
from confluir.codegen.isa import Dot, Isa
from confluir.codegen.kernels.contraction.kernel import TOTAL, Product
from confluir.codegen.kernels.contraction.unpacking import right_inputs
from confluir.codegen.llvm import dots
from confluir.codegen.llvm.builder import Pointer, Value
from confluir.codegen.llvm.scope import Lanes, Scope
from confluir.formula import Size, Symbol, coefficient, estimate, extent
from confluir.runtime.abi import CACHE_LINE

_STEPS_AHEAD = 16
_MIN_ACCUMULATORS = 4  # enough to multiply weights as fast as L2 delivers them


class Prefetch(NamedTuple):
    """Asks for `lines` cache lines at `start + step * k` during each step `k` along the depth."""

    start: Pointer
    step: Value
    lines: int


def row_starts(scope: Scope, matmul: Product, row: Symbol, rows: Sequence[Value]) -> list[Pointer]:
    assert matmul.left is not None
    first = moved(matmul.left, dict.fromkeys(matmul.depth, 0))
    return [scope.inner({row: position}).address(first) for position in rows]


def panel_start(scope: Scope, matmul: Product, number: Value) -> Pointer:
    return scope.address(matmul.panels.first) + number * scope.size(matmul.steps * matmul.panels.step_length)


def row_strides(matmul: Product) -> list[Size]:
    assert matmul.left is not None
    strides = [coefficient(matmul.left.offset, variable) for variable in matmul.depth]
    return [stride for stride in strides if stride is not None]


def multiply(
    scope: Scope,
    matmul: Product,
    rows: Sequence[Pointer],
    strides: Sequence[Size],
    panel: Pointer,
    span: tuple[Value, Value] | None = None,
    prefetch: Prefetch | None = None,
    streams: int = 1,
    places: Sequence[Mapping[Symbol, Value]] = (),
    may_reorder: bool = False,
) -> list[list[Value]]:
    """For each row, its products with the panel's columns, summed over `span` of the outermost depth loop.

    That loop takes turns between `streams` stretches of the panel. `places` say which row each is, for the scales.
    With `may_reorder`, a tile that is too small to hide the latency of its sums takes turns between copies of them.
    """
    code, panels, dot, depth = scope.code, matmul.panels, matmul.panels.dot, matmul.depth
    bands = [rows[first : first + dot.rows] for first in range(0, len(rows), dot.rows)]
    along_rows = sum((variable.formula * stride for variable, stride in zip(depth, strides, strict=True)), 0)
    is_transposed = bool(strides) and estimate(strides[-1]) * dot.left.itemsize > CACHE_LINE and not dot.widens_pairs
    accumulators = len(bands) * panels.vectors
    zeros = [code.constant(0, dot.sum, dot.rows * dot.columns)] * accumulators
    steps_per_load = _steps_per_load(matmul, strides, code.isa)
    copies = max(_MIN_ACCUMULATORS // accumulators, 1) if may_reorder and dot.sum.is_float and not matmul.groups else 1

    def step(at: Scope, sums: Sequence[Value], loaded: Iterator[Sequence[Value]] | None = None) -> list[Value]:
        """`loaded` gives the left inputs of each instruction, if they are in registers already."""
        if prefetch is not None:
            ahead = prefetch.start + at.size(matmul.step) * prefetch.step
            for line in range(prefetch.lines):
                (ahead + line * CACHE_LINE).prefetch(level=2)
        if is_transposed:
            # Each step takes a new line, and the hardware does not prefetch across pages.
            (rows[-1] + at.size(along_rows + _STEPS_AHEAD * strides[-1])).prefetch(level=1)
        for number in range(panels.unrolled):
            offset = along_rows + number * dot.depth
            lefts = (dots.load_left(dot, [row + at.size(offset) for row in band]) for band in bands)
            rights, holds_left = right_inputs(at, matmul, panel, number), dot.rows > 1 or loaded is not None
            inputs = next(loaded) if loaded else lefts, rights
            sums = [*sums[accumulators:], *_accumulate_all(dot, sums[:accumulators], len(bands), *inputs, holds_left)]
        return list(sums)

    def steps_of_one_load(at: Scope, first: Value, *sums: Value) -> list[Value]:
        offset = at.inner({depth[-1]: first}).size(along_rows)
        loaded, updated = zip(*(dots.load_lefts(dot, row + offset) for row in rows), strict=True), list(sums)
        for number in range(steps_per_load):
            updated = step(at.inner({depth[-1]: first + number}), updated, loaded)
        return updated

    def by_row(sums: Sequence[Value]) -> list[list[Value]]:
        split = (dots.rows_of(dot, sums[n : n + panels.vectors]) for n in range(0, accumulators, panels.vectors))
        return [row for band in split for row in band][: len(rows)]

    def loop(at: Scope, level: int, carried: Sequence[Value]) -> list[Value]:
        if level == len(depth):
            return step(at, carried)
        if level and extent(depth[level]) == 1:
            return inside(at.inner({depth[level]: code.word(0)}), level, carried)
        part = None if level else span
        if level + 1 == len(depth) and steps_per_load > 1:
            first, end = part or (code.word(0), at.size(extent(depth[-1])))
            part = end - (end - first) % steps_per_load, end
            carried = code.loop(first, part[0], steps_per_load, partial(steps_of_one_load, at), carried)
        elif level + 1 == len(depth) and copies > 1:
            return in_turns(at, level, *(part or (code.word(0), at.size(extent(depth[-1])))), 1, carried)
        return at.each(depth[level], lambda inner, *so_far: inside(inner, level, so_far), carried, span=part)

    def in_turns(
        at: Scope, level: int, first: Value, end: Value, by: Value | int, sums: Sequence[Value]
    ) -> list[Value]:
        """An innermost loop is unrolled until each copy of the sums is back in its own registers."""

        def visit(times: int, position: Value, *so_far: Value) -> list[Value]:
            updated = list(so_far)
            for number in range(times):
                updated = inside(at.inner({depth[level]: position + by * number}), level, updated)
            return updated

        if level + 1 == len(depth) and copies > 1:

            def several(position: Value, _: Value, *so_far: Value) -> list[Value]:
                return [position + by * copies, *visit(copies, position, *so_far)]

            first, *sums = code.loop(first, end - by * (copies - 1), by * copies, several, [first, *sums])
        return code.loop(first, end, by, partial(visit, 1), sums)

    def inside(at: Scope, level: int, carried: Sequence[Value]) -> list[Value]:
        if level + 1 == matmul.groups:
            return _add_group(at, matmul, places, by_row(loop(at, level + 1, zeros)), carried)
        if level + 2 == len(depth) and dot.widens_pairs and extent(depth[-1]) * panels.unrolled != 1:
            pairs = loop(at, level + 1, [dots.no_sums(code, dot)] * accumulators)
            return [sums + dots.widened_sums(dot, run) for sums, run in zip(carried, pairs, strict=True)]
        return loop(at, level + 1, carried)

    def interleave(carried: Sequence[Value]) -> list[Value]:
        first, end = span or (code.word(0), scope.size(extent(depth[0])))
        stretch = (end - first + (streams - 1)) / streams
        return code.loop(first, first + stretch, 1, lambda n, *sums: in_turns(scope, 0, n, end, stretch, sums), carried)

    lanes = code.isa.lanes(matmul.sum_type)
    per_row = panels.width // lanes
    start = [code.constant(0, matmul.sum_type, lanes)] * (len(rows) * per_row) if matmul.groups else zeros * copies
    totals = loop(scope, 0, start) if streams == 1 else interleave(start)
    if matmul.groups:
        return [totals[n : n + per_row] for n in range(0, len(totals), per_row)]
    return by_row([reduce(operator.add, totals[n::accumulators]) for n in range(accumulators)])


def _steps_per_load(matmul: Product, strides: Sequence[Size], isa: Isa) -> int:
    """Where a multiply can pick a lane, one load of a row serves several steps of the innermost loop.

    That takes a register for each row, and leaves none in which to expand the right operand.
    """
    panels, dot = matmul.panels, matmul.panels.dot
    is_dense = len(strides) > matmul.groups and strides[-1] == dot.depth * panels.unrolled
    if is_dense and panels == panels.expanded and dots.takes_left_from_a_lane(dot, isa):
        return max(dot.columns // panels.unrolled, 1)
    return 1


def _accumulate_all(
    dot: Dot, sums: Sequence[Value], bands: int, lefts: Iterable[Value], rights: Iterable[Value], holds_left: bool
) -> list[Value]:
    """One operand stays in registers. Each input of the other is loaded just before its products."""
    updated, vectors = list(sums), len(sums) // bands
    if not holds_left:
        held = list(enumerate(rights))
        pairs = ((band, left, vector, right) for band, left in enumerate(lefts) for vector, right in held)
    else:
        held = list(enumerate(lefts))
        pairs = ((band, left, vector, right) for vector, right in enumerate(rights) for band, left in held)
    for band, left, vector, right in pairs:
        updated[band * vectors + vector] = dots.accumulate(dot, sums[band * vectors + vector], left, right)
    return updated


def _add_group(
    scope: Scope,
    matmul: Product,
    places: Sequence[Mapping[Symbol, Value]],
    sums: Sequence[Sequence[Value]],
    totals: Sequence[Value],
) -> list[Value]:
    assert matmul.scaled is not None
    lane, previous, updated = matmul.place[1], iter(totals), []
    for place, row in zip(places, sums, strict=True):
        for number, vector in enumerate(row):
            at = scope.inner({**place, lane: scope.code.word(number * vector.width)}, Lanes(lane, vector.width))
            at.give({SUM: vector, TOTAL: next(previous)})
            updated.append(at.value(matmul.scaled))
    return updated


def spill(tile: Sequence[Sequence[Value]], destination: Pointer, row_length: Value | int, *, add: bool = False) -> None:
    for number, row in enumerate(tile):
        start = destination + destination.code.word(row_length) * number
        for position, vector in enumerate(row):
            place = start + position * vector.width
            place.store(vector + place.load(vector.width) if add else vector)
    # Or else LLVM may keep the constants of what follows in registers all along, and put the accumulators on the stack.
    destination.code.vacate_vector_registers()


def for_each_height(
    scope: Scope, rows: Size, height: int, first: Value, count: Value, body: Callable[[list[Value]], None]
) -> None:
    """Run `body` on the row numbers of a tile that has `count` rows left, of `rows` in all.

    With a dynamic count there are tiles of a few heights, and the last row stands in for any that are missing.
    """
    if isinstance(rows, int):
        heights = [size for size in (height, rows % height) if 0 < size <= rows]
    else:
        heights = [height, height // 2, 1]

    def tile(size: int) -> None:
        is_exact = isinstance(rows, int) or size == 1
        body([first + (row if is_exact else (count - 1).minimum(row)) for row in range(size)])

    def choose(options: Sequence[int]) -> None:
        if len(options) == 1:
            tile(options[0])
        else:
            scope.code.branch(count > options[1], lambda: tile(options[0]), lambda: choose(options[1:]))

    choose(heights or [1])
