"""Blocks of squares, and the scratch memory that they take."""

from dataclasses import dataclass

from confluir.codegen.isa import Isa
from confluir.codegen.kernels.contraction.tile import MIN_TASKS, tile_rows
from confluir.codegen.kernels.family import Tiling
from confluir.codegen.kernels.winograd.kernel import WinogradKernel
from confluir.formula import Size, ceildiv, estimate, maximum, product

_MAX_BLOCK_SQUARES = 56


@dataclass(frozen=True)
class WinogradTiling(Tiling):
    """A task computes `panels` panels of `block` squares."""

    tile_rows: int
    block: Size
    panels: Size
    prefetches: bool  # whether the weights come from beyond the cache
    input_length: Size  # of one square in scratch memory; its last element says whether the square is uneven
    sums_length: int
    grid: tuple[Size, Size]


def tile(kernel: WinogradKernel, isa: Isa) -> WinogradTiling:
    matmul, squares, count = kernel.direct.product, kernel.squares, product(kernel.squares.grid)
    width, height = matmul.panels.width, tile_rows(matmul.panels, isa)
    all_panels = panels = matmul.panel_count
    block: Size = 2 * height
    # Weights that do not stay in L2 are worth reading for many squares. Each task transforms its inputs anew.
    if prefetches := estimate(squares.points * squares.channels * all_panels) * width * 4 > isa.l2_bytes // 2:
        blocks = maximum(ceildiv(count, _MAX_BLOCK_SQUARES), 1 + (all_panels == 1))
        block = maximum(ceildiv(count, blocks * height), 1) * height
        panels = ceildiv(all_panels, maximum(ceildiv(MIN_TASKS, blocks), 1))
    # One more cache line keeps the squares from falling into the same sets.
    input_length, sums_length = ceildiv(squares.points * squares.channels, 16) * 16 + 16, squares.points * width + 16
    scratch = 4 * (block * (input_length + sums_length) + squares.side**2 * width)
    grid = ceildiv(count, block), ceildiv(all_panels, maximum(panels, 1))
    return WinogradTiling(
        height, block, panels, prefetches, input_length, sums_length, grid, tasks=product(grid), scratch_bytes=scratch
    )
