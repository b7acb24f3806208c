"""Register tiles, cache blocks and tasks for a contraction."""

from dataclasses import dataclass

from confluir.codegen.graph.expr import Argument
from confluir.codegen.isa import Dot, Isa
from confluir.codegen.kernels.calls import Stream
from confluir.codegen.kernels.contraction.kernel import ContractionKernel, Panels, Product
from confluir.codegen.kernels.family import Tiling
from confluir.formula import (
    Size,
    ceildiv,
    coefficient,
    estimate,
    extent,
    is_nonnegative,
    loop_symbols,
    maximum,
    product,
    symbols,
)
from confluir.runtime.abi import CACHE_LINE

TASK_MULTIPLIES = 1 << 18
MIN_TASKS = 4

_MAX_TILE_ROWS = 8  # each may need a register for its address
_FEW_REGISTERS = 16
_SHARED_MULTIPLIES = 1 << 15  # fewer take less time than waking the other threads
_MIN_BLOCK_ROWS = 48  # fewer would not hide the time to fetch a panel
_MAX_BLOCK_ROWS, _MAX_BLOCK_COLUMNS = 256, 256
_TILES_PER_EXPANSION = 16
_SHORT_SUM = 128  # steps
_MIN_MATRIX_ROWS = 12  # fewer are as fast in vectors, since their weights take longer to arrive
_MIN_MATRIX_STEPS = 4  # an instruction on tiles takes as long for few steps as for many


@dataclass(frozen=True)
class MatrixTiling:
    """For calls with at least `least_rows`, in which tile registers hold two bands of `band_rows` at a time."""

    least_rows: int
    band_rows: int
    steps: int  # of the vector instruction, that one on tiles stands for
    row_stride: Size | None  # if the left operand is a matrix already
    copy_stride: int  # in bytes, of the rows that are copied into one

    @property
    def rows(self) -> int:
        return 2 * self.band_rows


@dataclass(frozen=True)
class ContractionTiling(Tiling):
    """A block takes `block_rows` rows of `block_panels` panels, and `chunk` iterations of the outer loop at a time."""

    tile_rows: int
    block_rows: Size
    block_panels: int
    chunk: Size | None
    prefetches: bool  # whether the panels come from beyond the cache, and are worth prefetching
    prefetches_results: bool  # whether a tile would otherwise wait for the lines that it writes
    grid: tuple[Size, Size, Size]  # batches, and blocks of rows and of panels
    is_shared: bool  # whether each block is a task; or else one task goes through the whole grid
    expanded_at: Size | None  # where in the scratch memory several tiles share the expansion of a narrow panel
    matrix: MatrixTiling | None
    matrix_at: Size  # where in the scratch memory the sums of a group lie, and then the copied rows


def tile_rows(panels: Panels, isa: Isa) -> int:
    """As many rows of accumulators as fit beside one step of either operand, and one input from the other."""
    available = isa.registers - (1 if panels.dot.is_fused else 2) - (panels.dot.widens_pairs is not None)
    left_inputs = max((available - panels.vectors) // panels.vectors, available // (panels.vectors + 1))
    if isa.registers == _FEW_REGISTERS and panels.vectors == 3:
        left_inputs = 3  # a fourth would fit, but LLVM spills
    return min(left_inputs * panels.dot.rows, _MAX_TILE_ROWS)


def panel_vectors(columns: Size, dot: Dot, isa: Isa, *, of_weights: bool) -> int:
    """The panel width that wastes least on padding; narrow panels load more for each multiply."""
    needed = ceildiv(estimate(columns), dot.columns)
    unit = ceildiv(isa.lanes(dot.sum), dot.columns)  # the epilogue takes whole registers of a row
    # A left input of several rows takes an instruction to join them, which a wider panel shares among more products.
    widest = max(isa.registers // 8 * dot.rows // unit, 1) * unit
    costs = {width: width + 0.1 + 0.3 * (width == 1) for width in range(widest, 0, -unit)}
    if isa.registers == _FEW_REGISTERS and dot.is_fused and dot.sum.is_float and of_weights:
        costs[3] = 3.2  # not for attention, whose other product would have to make do with as few rows
    return min(costs, key=lambda width: ceildiv(needed, width) * costs[width])


def tile(kernel: ContractionKernel, isa: Isa) -> ContractionTiling:
    matmul, rows, batches = kernel.product, extent(kernel.row), extent(kernel.batch)
    panels, matrix = matmul.panels, _matrix_tiling(kernel, isa)
    vector_rows, step_bytes = tile_rows(panels, isa), panels.step_bytes
    height = matrix.rows if matrix else vector_rows
    # One instruction widens a weight, which is no dearer than reading a wider one. More are worth doing once.
    is_encoded = panels != panels.expanded if matrix else panels.shares_bytes or panels.expansion is not None
    expands = is_encoded and not is_nonnegative(vector_rows - rows)
    read_bytes = panels.expanded.step_bytes if expands else step_bytes

    # A panel is used once for each tile of rows, so it has to stay in L2 beside the one being prefetched.
    chunk: Size | None = None
    if (pieces := ceildiv(estimate(matmul.steps) * read_bytes, isa.l2_bytes // 4)) > 1 and not matrix:
        chunk = ceildiv(estimate(extent(matmul.depth[0])), pieces)

    # Panels share the cost of copying rows.
    room = isa.l2_bytes // 4 if matrix and matrix.row_stride is None else isa.l1_bytes // 2
    together = 1 if chunk else _panels_together(matmul, read_bytes, room)

    # Even panels that would fit in L2 are not there yet: the other layers have pushed them out.
    prefetches = estimate(matmul.panel_count * matmul.steps) * step_bytes > isa.l2_bytes // 8
    if matrix:
        block_rows = _matrix_rows(rows, matrix, matmul.panel_count * batches, isa)
    elif prefetches:
        block_rows = _streamed_rows(rows, height, matmul.panel_count * batches)
    else:
        tiles = ceildiv(TASK_MULTIPLIES, max(estimate(matmul.steps), 1) * panels.step_multiplies * height * together)
        block_rows = min(max(tiles, _TILES_PER_EXPANSION * expands), _MAX_BLOCK_ROWS // height) * height
    # Short rows are no reason to leave a thread idle.
    blocks = max(
        ceildiv(estimate(matmul.panel_count), together),
        ceildiv(2 * MIN_TASKS, max(estimate(batches * ceildiv(rows, block_rows)), 1)),
    )
    together = max(int(ceildiv(estimate(matmul.panel_count), blocks)), 1)
    scratch = (height if chunk is None else block_rows) * together * panels.width * matmul.sum_type.itemsize
    matrix_at = scratch = ceildiv(scratch, CACHE_LINE) * CACHE_LINE
    if matrix:
        scratch += height * (panels.width * panels.dot.sum.itemsize + matrix.copy_stride)
    expanded_at = scratch if expands else None
    if expands:
        scratch += (together * matmul.steps if chunk is None else chunk * matmul.inner_steps) * read_bytes
    grid = batches, ceildiv(rows, block_rows), ceildiv(matmul.panel_count, together)
    multiplies = batches * rows * matmul.steps * matmul.panel_count * matmul.panels.step_multiplies
    is_shared = not is_nonnegative(_SHARED_MULTIPLIES - multiplies)
    tasks = product(grid) if is_shared else 1
    return ContractionTiling(
        vector_rows,
        block_rows,
        together,
        chunk,
        prefetches or matrix is not None,
        matrix is None and _writes_faster_than_memory(kernel, isa),
        grid,
        is_shared,
        expanded_at,
        matrix,
        matrix_at,
        tasks=tasks,
        scratch_bytes=scratch,
        stream=_stream(matmul, together, grid) if is_shared else None,
    )


def _writes_faster_than_memory(kernel: ContractionKernel, isa: Isa) -> bool:
    matmul, destination = kernel.product, kernel.destination
    results = extent(kernel.batch) * extent(kernel.row) * extent(matmul.column)
    is_large = estimate(results) * destination.dtype.itemsize > 4 * isa.l2_bytes
    return is_large and estimate(matmul.steps) <= _SHORT_SUM and coefficient(destination.offset, matmul.column) == 1


def _matrix_tiling(kernel: ContractionKernel, isa: Isa) -> MatrixTiling | None:
    matmul, panels = kernel.product, kernel.product.panels
    tile_dot, in_a_sum = isa.tile_dot_for(panels.dot), product(map(extent, matmul.depth[matmul.groups :]))
    if tile_dot is None or is_nonnegative(_MIN_MATRIX_ROWS - 1 - extent(kernel.row)):
        return None
    if not (isinstance(matmul.steps, int) and isinstance(in_a_sum, int) and matmul.steps):
        return None
    steps = max(n for n in range(1, tile_dot.columns + 1) if in_a_sum * panels.unrolled % n == 0)
    if steps < _MIN_MATRIX_STEPS:
        return None
    assert matmul.left is not None
    unit = panels.dot.depth * panels.unrolled
    across = matmul.left.offset - matmul.step * unit
    stride = coefficient(across, kernel.row)
    is_matrix = stride is not None and not loop_symbols(stride) and symbols(across).isdisjoint(matmul.depth)
    lines = ceildiv(matmul.steps * unit * panels.dot.left.itemsize, CACHE_LINE) | 1  # an odd number uses every set
    return MatrixTiling(_MIN_MATRIX_ROWS, tile_dot.rows, steps, stride if is_matrix else None, lines * CACHE_LINE)


def _matrix_rows(rows: Size, matrix: MatrixTiling, panels: Size, isa: Isa) -> Size:
    """Tiles multiply faster than weights arrive, so as many rows as stay in L2 share one pass over those."""
    most = min(max(isa.l2_bytes // 2 // matrix.copy_stride, matrix.rows), _MAX_BLOCK_ROWS)
    blocks = maximum(ceildiv(rows, most), ceildiv(MIN_TASKS, max(estimate(panels), 1)))
    return maximum(ceildiv(rows, blocks * matrix.band_rows), 1) * matrix.band_rows


def _stream(matmul: Product, together: int, grid: tuple[Size, Size, Size]) -> Stream | None:
    """The panels, in the calls in which there is one block of rows."""
    panels, is_one_pass = matmul.panels, maximum(2 - grid[0] * grid[1], 0)
    assert isinstance(panels.first.buffer, Argument)
    task_bytes = is_one_pass * together * matmul.steps * panels.step_bytes
    return None if task_bytes == 0 else Stream(panels.first.buffer.position, task_bytes)


def _panels_together(matmul: Product, step_bytes: int, room: int) -> int:
    """A short sum leaves little time to wait for its results' memory, so a tile goes on along the row."""
    panel_bytes = max(estimate(matmul.steps) * step_bytes, 1)
    most = min(room // panel_bytes, _MAX_BLOCK_COLUMNS // matmul.panels.width)
    return max(min(most, estimate(matmul.panel_count)), 1)


def _streamed_rows(rows: Size, height: int, panels: Size) -> Size:
    """The rows that share one pass over the panels."""
    blocks = maximum(ceildiv(rows, _MAX_BLOCK_ROWS), 1)
    # With an even number of blocks, a core keeps to the rows that it wrote in the kernel before.
    if estimate(rows) >= 2 * _MIN_BLOCK_ROWS or estimate(panels * blocks) < MIN_TASKS:
        blocks = 2 * maximum(ceildiv(rows, 2 * _MAX_BLOCK_ROWS), 1)
    if isinstance(share := rows // blocks, int) and share * blocks == rows and share >= _MIN_BLOCK_ROWS // 2:
        return share
    return maximum(ceildiv(rows, blocks * height), 1) * height
