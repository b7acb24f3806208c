"""Emits the blocks of a contraction, and its epilogue."""

from collections.abc import Callable, Mapping
from functools import partial

from confluir import dtypes
from confluir.codegen.graph.contractions import SUM
from confluir.codegen.kernels.contraction import microkernel, unpacking
from confluir.codegen.kernels.contraction.kernel import ContractionKernel, Product
from confluir.codegen.kernels.contraction.matrix_unit import MatrixUnit
from confluir.codegen.kernels.contraction.microkernel import Prefetch
from confluir.codegen.kernels.contraction.tile import ContractionTiling
from confluir.codegen.kernels.family import Task
from confluir.codegen.kernels.tasks import coordinates, share
from confluir.codegen.llvm.builder import Pointer, Value
from confluir.codegen.llvm.scope import Scope
from confluir.codegen.llvm.widths import vector_width
from confluir.formula import ceildiv, estimate, extent, is_nonnegative, maximum, minimum, product
from confluir.runtime.abi import CACHE_LINE

_PAGE = 4096

_Span = tuple[Value, Value]


def emit(scope: Scope, kernel: ContractionKernel, tiling: ContractionTiling, task: Task) -> None:
    if tiling.is_shared:
        _Block(scope, kernel, tiling, task.number, task.scratch).emit()
    else:
        blocks = scope.size(product(tiling.grid))
        scope.code.loop(0, blocks, 1, lambda block: _Block(scope.inner(), kernel, tiling, block, task.scratch).emit())


class _Block:
    """Some rows by some panels."""

    def __init__(
        self, scope: Scope, kernel: ContractionKernel, tiling: ContractionTiling, number: Value, scratch: Pointer
    ) -> None:
        batch, rows, self._panel_group = coordinates(scope, number, tiling.grid)
        self._scope, self._kernel, self._tiling = scope.inner({kernel.batch: batch}), kernel, tiling
        self._code, self._matmul, self._scratch = scope.code, kernel.product, scratch
        self._start, self._end = share(scope, rows, tiling.block_rows, extent(kernel.row))
        self._panels = share(scope, self._panel_group, tiling.block_panels, self._matmul.panel_count)
        self._width = tiling.block_panels * self._matmul.panels.width
        self._unit = MatrixUnit(self._scope, kernel, tiling, scratch) if tiling.matrix else None

    def emit(self) -> None:
        outer = extent(self._matmul.depth[0])
        if self._unit is not None:
            self._by_unit(self._unit.registers.configure)
            self._tiles(None)
            self._by_unit(self._unit.registers.release)
        elif (chunk := self._tiling.chunk) is None:
            self._tiles(None)
        else:
            chunks = self._scope.size(maximum(ceildiv(outer, chunk), 1))  # an empty sum still has to be written
            self._code.loop(0, chunks, 1, lambda number: self._tiles(share(self._scope, number, chunk, outer)))

    def _tiles(self, span: _Span | None) -> None:
        scope, matmul, tiling = self._scope, self._matmul, self._tiling

        def expanded(column: Value) -> tuple[Product, Pointer]:
            assert tiling.expanded_at is not None
            buffer = self._scratch.of(dtypes.int8) + scope.size(tiling.expanded_at)
            before = column * scope.size(matmul.steps * (matmul.panels.expanded.step_bytes // matmul.panels.width))
            return unpacking.expanded(scope, matmul, span, buffer + before)

        def expand(at: Scope, panel: Pointer, column: Value) -> None:
            unpacking.expand(at, matmul, panel, span, *expanded(column))

        if expands := tiling.expanded_at is not None:
            self._by_tiles(partial(self._each_panel, expand))

        height = self._code.word(tiling.tile_rows)
        if tiling.matrix:
            height = (scope.size(extent(self._kernel.row)) >= tiling.matrix.least_rows).select(
                self._code.word(tiling.matrix.rows), height
            )

        def tile(first: Value) -> None:
            count = (self._end - first).minimum(height)
            sums = self._scratch.of(matmul.sum_type) + (0 if span is None else (first - self._start) * self._width)

            def one_of_many(at: Scope, panel: Pointer, column: Value) -> None:
                prefetch = self._prefetch(panel, span, first) if tiling.prefetches else None
                own, inputs = expanded(column) if expands else (matmul, panel)
                self._multiply(at, own, inputs, first, count, sums + column, span, prefetch, 1)

            def only(at: Scope, panel: Pointer, column: Value) -> None:
                prefetch, streams = _ahead_of_only_tile(matmul, panel) if tiling.prefetches else (None, 1)
                self._multiply(at, matmul, panel, first, count, sums + column, span, prefetch, streams, is_only=True)

            def finish() -> None:
                emit_epilogue(scope, self._kernel, sums, first, count, self._panel_group, width=self._width)

            def in_vectors() -> None:
                if tiling.prefetches or expands:
                    self._by_tiles(partial(self._each_panel, one_of_many), partial(self._each_panel, only))
                else:
                    self._each_panel(only)

            def in_tile_registers() -> None:
                unit = self._unit
                assert unit is not None
                left = unit.left_rows(first, count)

                def multiply(at: Scope, panel: Pointer, column: Value) -> None:
                    ahead = unit.share_of_next(at, panel, first - self._start, self._end - self._start)
                    unit.multiply(
                        at, left, expanded(column)[1] if expands else panel, sums + column, self._width, ahead
                    )

                self._each_panel(multiply)

            if tiling.prefetches_results:
                self._code.loop(first, first + count, 1, self._prefetch_results)
            self._by_unit(in_tile_registers, in_vectors)
            if span is None:
                finish()
            else:
                self._code.branch(span[1] == scope.size(extent(matmul.depth[0])), finish)

        self._code.loop(self._start, self._end, height, tile)

    def _prefetch_results(self, row: Value) -> None:
        at = self._scope.inner({self._kernel.row: row, self._matmul.column: self._panel_group * self._width})
        start = at.address(self._kernel.destination)
        for column in range(0, self._width, CACHE_LINE // self._kernel.destination.dtype.itemsize):
            (start + column).prefetch(level=2)

    def _by_tiles(self, if_many: Callable[[], None], if_one: Callable[[], None] = lambda: None) -> None:
        self._by_rows(self._tiling.tile_rows + 1, if_many, if_one)

    def _by_unit(self, in_tile_registers: Callable[[], None], in_vectors: Callable[[], None] = lambda: None) -> None:
        if self._tiling.matrix is None:
            in_vectors()
        else:
            self._by_rows(self._tiling.matrix.least_rows, in_tile_registers, in_vectors)

    def _by_rows(self, least: int, if_enough: Callable[[], None], if_fewer: Callable[[], None]) -> None:
        rows = extent(self._kernel.row)
        if is_nonnegative(least - 1 - rows):
            if_fewer()
        elif is_nonnegative(rows - least):
            if_enough()
        else:
            self._code.branch(self._scope.size(rows) >= least, if_enough, if_fewer)

    def _each_panel(self, body: Callable[[Scope, Pointer, Value], None]) -> None:
        """`body` also gets the panel's first column, counted from the block's."""

        def visit(number: Value) -> None:
            at = self._scope.inner(dict.fromkeys(self._matmul.place[:1], number))
            column = (number - self._panels[0]) * self._matmul.panels.width
            body(at, microkernel.panel_start(at, self._matmul, number), column)

        if self._tiling.block_panels == 1:
            visit(self._panels[0])
        else:
            self._code.loop(*self._panels, 1, visit)

    def _multiply(
        self,
        scope: Scope,
        matmul: Product,
        panel: Pointer,
        first: Value,
        count: Value,
        sums: Pointer,
        span: _Span | None,
        prefetch: Prefetch | None,
        streams: int,
        is_only: bool = False,
    ) -> None:
        row, tiling = self._kernel.row, self._tiling

        def of_rows(rows: list[Value]) -> None:
            starts, strides = microkernel.row_starts(scope, matmul, row, rows), microkernel.row_strides(matmul)
            places = [{row: number} for number in rows]
            is_alone = extent(row) == 1 or (is_only and tiling.prefetches)  # equal rows should round alike
            totals = microkernel.multiply(
                scope, matmul, starts, strides, panel, span, prefetch, streams, places, may_reorder=is_alone
            )
            spill = partial(microkernel.spill, totals, sums, self._width)
            if span is None:
                spill()
            else:
                self._code.branch(span[0] == 0, spill, partial(spill, add=True))

        rows = extent(row)
        to_tile = tiling.block_rows if isinstance(rows, int) and rows % tiling.block_rows == 0 else rows
        microkernel.for_each_height(scope, to_tile, tiling.tile_rows, first, count, of_rows)

    def _prefetch(self, panel: Pointer, span: _Span | None, first_row: Value) -> Prefetch:
        """What the next block multiplies lies right behind what this one does; each tile fetches its share of it."""
        scope, matmul, tiling = self._scope, self._matmul, self._tiling
        step_bytes, tile = matmul.panels.step_bytes, (first_row - self._start) / tiling.tile_rows
        bounds = span or (self._code.word(0), scope.size(extent(matmul.depth[0])))
        first, last = (bound * scope.size(matmul.inner_steps) for bound in bounds)
        tiles = maximum(ceildiv(minimum(extent(self._kernel.row), tiling.block_rows), tiling.tile_rows), 1)
        share_bytes = ceildiv(step_bytes, tiles)
        lines = ceildiv(share_bytes if isinstance(share_bytes, int) else min(step_bytes, 2 * CACHE_LINE), CACHE_LINE)
        step = scope.size(minimum(share_bytes, lines * CACHE_LINE))
        behind = last * (step_bytes * tiling.block_panels)
        return Prefetch(panel.of(dtypes.int8) + (behind + (tile * (last - first) - first) * step), step, int(lines))


def _ahead_of_only_tile(matmul: Product, panel: Pointer) -> tuple[Prefetch | None, int]:
    """What to prefetch, and in how many streams to read. A narrow panel's steps are too short to take turns."""
    panels, streams = matmul.panels, panel.code.isa.streams
    is_long = estimate(matmul.steps) * panels.step_bytes >= streams * _PAGE  # the hardware follows one stream a page
    if streams > 1 and is_long and (panels.stored.bits >= 32 or panels.step_bytes >= 4 * CACHE_LINE):
        return None, streams
    lines = int(ceildiv(panels.step_bytes, CACHE_LINE))
    return Prefetch(panel.of(dtypes.int8) + _PAGE, panel.code.word(panels.step_bytes), lines), 1


def emit_epilogue(
    scope: Scope,
    kernel: ContractionKernel,
    tile: Pointer,
    first: Value,
    count: Value,
    panel_number: Value,
    of_row: Callable[[Value], Mapping[str, Value]] = lambda row: {},
    width: int = 0,
) -> None:
    """Turn a tile of sums into results. A loop over its rows keeps the code small, whatever has been fused.

    `of_row` has any further values that the epilogue is given for a row of the tile. With a `width`, the tile has
    several panels side by side, and `panel_number` counts such groups.
    """
    matmul = kernel.product
    width, lanes = width or matmul.panels.width, scope.code.isa.lanes(tile.dtype)
    columns = share(scope, panel_number, width, extent(matmul.column))
    # Narrow results are packed from several registers at once.
    at_once = max(
        vector_width(width, kernel.epilogue, scope.code.isa),
        lanes * min(2, 4 // kernel.destination.dtype.itemsize),
        lanes,
    )
    while at_once > lanes and (width % at_once != 0 or extent(matmul.column) % at_once != 0):
        at_once //= 2

    def finish_row(row: Value) -> None:
        at_row = scope.inner({kernel.row: first + row})
        sums = tile + (row * width - columns[0])
        at_row.give(of_row(row))
        at_row.hoist(kernel.epilogue)
        at_row.given[SUM] = lambda at: (sums + at.bound[matmul.column]).load(at_once)
        at_row.each(
            matmul.column,
            lambda at: at.store(kernel.destination, at.value(kernel.epilogue)),
            width=at_once,
            span=columns,
        )

    scope.code.loop(0, count, 1, finish_row)
