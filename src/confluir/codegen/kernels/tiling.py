"""Register tiles, cache blocks and tasks, from the target description."""

from dataclasses import dataclass

from confluir.codegen.graph.expr import Expr, walk
from confluir.codegen.graph.nodes import is_expensive
from confluir.codegen.isa import Isa
from confluir.codegen.kernels.loops.windows import Windows, sliding_windows
from confluir.codegen.kernels.steps import AttentionKernel, ContractionKernel, LoopKernel, Product, WinogradKernel
from confluir.dtypes import DType, float32
from confluir.formula import Size, ceildiv, estimate, extent, is_nonnegative, maximum, product

_MAX_TILE_ROWS = 8  # each may need a register for its address
_LOOP_TASK_OPS = 1 << 16  # a microsecond or two, which is what handing out a task is worth
_TASK_MULTIPLIES = 1 << 18
_SHARED_MULTIPLIES = 1 << 15  # fewer take less time than waking the other threads
_MIN_BLOCK_ROWS = 48  # fewer would not hide the time to fetch a panel
_MAX_BLOCK_ROWS = 256
_MAX_BLOCK_SQUARES = 56
_EXPENSIVE_OP = 8
_MIN_TASKS = 16


def tile_rows(vectors: int, isa: Isa) -> int:
    """As many rows of accumulators as fit beside one row of the panel and a broadcast element."""
    spare = 1 if "fma" in isa.features else 2
    return min((isa.registers - vectors - spare) // vectors, _MAX_TILE_ROWS)


def panel_vectors(columns: Size, dtype: DType, isa: Isa) -> int:
    """The panel width that wastes least on padding; narrow panels load more for each multiply."""
    needed = ceildiv(estimate(columns), isa.lanes(dtype))
    widths = range(isa.registers // 8, 0, -1)  # on AVX2, three vectors by four rows make LLVM spill
    return min(widths, key=lambda width: ceildiv(needed, width) * (width + 0.1 + 0.3 * (width == 1)))


def panel_width(item: Product, isa: Isa) -> int:
    return item.vectors * isa.lanes(item.panels.dtype)


def depth_of(item: Product) -> Size:
    return product(map(extent, item.depth))


@dataclass(frozen=True)
class LoopTiling:
    """Each task takes one iteration of the first `level` loops and `chunk` iterations of the next."""

    level: int
    chunk: Size
    width: int
    tasks: Size
    windows: Windows | None = None
    scratch_bytes: Size = 0


ONE_TASK = LoopTiling(level=0, chunk=1, width=1, tasks=1)


def vector_width(length: Size, value: Expr, isa: Isa) -> int:
    """Several registers' worth at a time, where the loop is long and the body small enough."""
    lanes, size = isa.lanes(value.dtype), sum(_EXPENSIVE_OP if is_expensive(part) else 1 for part in walk(value))
    for factor in (4, 2):
        fits = length % (lanes * factor) == 0 or (isinstance(length, int) and length >= 8 * lanes * factor)
        if fits and size * factor <= 4 * isa.registers:
            return lanes * factor
    while isinstance(length, int) and lanes >= 2 * max(length, 2):
        lanes //= 2
    return lanes


def tile_loops(kernel: LoopKernel, isa: Isa) -> LoopTiling:
    width = vector_width(extent(kernel.vector), kernel.value, isa) if kernel.vector else 1
    if kernel.crosswise:
        width = isa.lanes(float32)
    if not kernel.shared:
        return ONE_TASK
    extents = [extent(variable) for variable in kernel.loops]
    works = [_work(kernel, level) for level in range(kernel.shared)]
    deepest = min(kernel.shared - 1, kernel.loops.index(kernel.vector) if kernel.vector else kernel.shared)
    if windows := sliding_windows(kernel, isa):
        width, deepest = windows.width, min(deepest, len(kernel.loops) - 2)
    level = next((level for level in range(deepest) if estimate(works[level]) <= _LOOP_TASK_OPS), deepest)
    is_tiled = kernel.crosswise and level == len(kernel.loops) - 2
    unit = width if is_tiled or kernel.loops[level] == kernel.vector else 1
    if windows and level == len(kernel.loops) - 2:
        unit = windows.neighbours
    chunk = maximum(_LOOP_TASK_OPS // maximum(works[level] * unit, 1), 1) * unit
    # Nothing may run for an empty output: what is hoisted out of its loops could read an empty input.
    is_filled = product(1 - maximum(1 - size, 0) for size in extents[level + 1 :])
    tasks = product(extents[:level]) * ceildiv(extents[level], chunk) * is_filled
    return LoopTiling(level, chunk, width, tasks, windows)


def _work(kernel: LoopKernel, level: int) -> Size:
    """The operations in one iteration of the loop at `level`."""
    inner = kernel.loops[level + 1 :]
    total: Size = 4 * product(map(extent, inner))
    for part in walk(kernel.value):
        repeats = product(extent(v) for v in part.loops if v in inner or v not in kernel.loops)
        total += repeats * (_EXPENSIVE_OP if is_expensive(part) else 1)
    return total


@dataclass(frozen=True)
class ContractionTiling:
    """A task computes `block_rows` rows of one panel, `chunk` iterations of the outermost depth loop at a time."""

    tile_rows: int
    block_rows: Size
    chunk: Size | None
    streams: bool  # whether the panels come from beyond the cache, and are worth prefetching
    grid: tuple[Size, Size, Size]  # batches, row blocks and panels
    is_shared: bool  # or else one task goes through the whole grid
    scratch_bytes: Size

    @property
    def tasks(self) -> Size:
        return product(self.grid) if self.is_shared else 1


def tile_contraction(kernel: ContractionKernel, isa: Isa) -> ContractionTiling:
    item, rows = kernel.product, extent(kernel.row)
    width, height = panel_width(item, isa), tile_rows(item.vectors, isa)
    row_bytes, depth = width * item.panels.dtype.bits // 8, depth_of(item)
    panels = ceildiv(extent(item.column), width)

    # A panel is used once for each tile of rows, so it has to stay in L2 beside the one being prefetched.
    chunk: Size | None = None
    if (pieces := ceildiv(estimate(depth) * row_bytes, isa.l2_bytes // 4)) > 1:
        chunk = ceildiv(estimate(extent(item.depth[0])), pieces)

    # Even panels that would fit in L2 are not there yet: the other layers have pushed them out.
    if streams := estimate(panels * depth) * row_bytes > isa.l2_bytes // 8:
        block_rows = _streamed_rows(rows, height, panels * extent(kernel.batch))
    else:
        tiles = ceildiv(_TASK_MULTIPLIES, max(estimate(depth), 1) * width * height)
        block_rows = min(tiles, _MAX_BLOCK_ROWS // height) * height
    scratch = (height if chunk is None else block_rows) * row_bytes
    grid = extent(kernel.batch), ceildiv(rows, block_rows), panels
    is_shared = not is_nonnegative(_SHARED_MULTIPLIES - extent(kernel.batch) * rows * depth * panels * width)
    return ContractionTiling(height, block_rows, chunk, streams, grid, is_shared, scratch)


def _streamed_rows(rows: Size, height: int, panels: Size) -> Size:
    """The rows that share one pass over the panels."""
    blocks = maximum(ceildiv(rows, _MAX_BLOCK_ROWS), 1)
    # With an even number of blocks, a core keeps to the rows that it wrote in the kernel before.
    if estimate(rows) >= 2 * _MIN_BLOCK_ROWS or estimate(panels * blocks) < _MIN_TASKS // 4:
        blocks = 2 * maximum(ceildiv(rows, 2 * _MAX_BLOCK_ROWS), 1)
    if isinstance(share := rows // blocks, int) and share * blocks == rows and share >= _MIN_BLOCK_ROWS // 2:
        return share
    return maximum(ceildiv(rows, blocks * height), 1) * height


@dataclass(frozen=True)
class AttentionTiling:
    tile_rows: int
    block_rows: int
    row_length: Size  # of the weights in scratch memory
    grid: tuple[Size, Size]
    scratch_bytes: Size

    @property
    def tasks(self) -> Size:
        return product(self.grid)


def tile_attention(kernel: AttentionKernel, isa: Isa) -> AttentionTiling:
    scores, mix = kernel.scores, kernel.mix.product
    height = min(tile_rows(scores.vectors, isa), tile_rows(mix.vectors, isa))
    keys = extent(scores.column)
    row_length = ceildiv(keys, panel_width(scores, isa)) * panel_width(scores, isa)
    per_row = estimate(keys * (depth_of(scores) + extent(mix.column)))
    block_rows = ceildiv(_TASK_MULTIPLIES, max(per_row, 1) * height) * height
    scratch = height * (row_length + panel_width(mix, isa) + 1) * scores.panels.dtype.bits // 8
    grid = extent(kernel.mix.batch), ceildiv(extent(kernel.mix.row), block_rows)
    return AttentionTiling(height, int(block_rows), row_length, grid, scratch)


@dataclass(frozen=True)
class WinogradTiling:
    """A task computes `panels` panels of `block` squares."""

    tile_rows: int
    block: Size
    panels: Size
    streams: bool
    input_length: Size  # of one square in scratch memory
    sums_length: int
    grid: tuple[Size, Size]
    scratch_bytes: Size

    @property
    def tasks(self) -> Size:
        return product(self.grid)


def tile_winograd(kernel: WinogradKernel, isa: Isa) -> WinogradTiling:
    item, squares, count = kernel.direct.product, kernel.squares, product(kernel.squares.grid)
    width, height = panel_width(item, isa), tile_rows(item.vectors, isa)
    all_panels = panels = ceildiv(extent(item.column), width)
    block: Size = 2 * height
    # Weights that do not stay in L2 are worth reading for many squares. Each task transforms its inputs anew.
    if streams := estimate(squares.points * squares.channels * all_panels) * width * 4 > isa.l2_bytes // 2:
        blocks = maximum(ceildiv(count, _MAX_BLOCK_SQUARES), 1 + (all_panels == 1))
        block = maximum(ceildiv(count, blocks * height), 1) * height
        panels = ceildiv(all_panels, maximum(ceildiv(_MIN_TASKS // 4, blocks), 1))
    # One more cache line keeps the squares from falling into the same sets.
    input_length, sums_length = ceildiv(squares.points * squares.channels, 16) * 16 + 16, squares.points * width + 16
    scratch = 4 * (block * (input_length + sums_length) + squares.side**2 * width)
    grid = ceildiv(count, block), ceildiv(all_panels, maximum(panels, 1))
    return WinogradTiling(height, block, panels, streams, input_length, sums_length, grid, scratch)
