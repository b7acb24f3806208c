"""Finds the convolutions for which Winograd's filtering pays."""

from dataclasses import dataclass

from confluir.codegen.graph.contractions import Contraction, contractions_into
from confluir.codegen.graph.expr import Load, Reduce, contains
from confluir.codegen.graph.narrow_weights import codes_of
from confluir.codegen.graph.neighbours import Neighbours
from confluir.codegen.graph.nodes import Node, reads_only_weights
from confluir.codegen.graph.rewriting import rewrite
from confluir.codegen.graph.widening import narrowest
from confluir.codegen.isa import Isa
from confluir.codegen.kernels.family import Match
from confluir.codegen.kernels.winograd.kernel import Squares
from confluir.codegen.kernels.winograd.matrices import POINTS, TAPS
from confluir.dtypes import float32
from confluir.formula import estimate, extent, product

_WEIGHT_COST = 2  # of reading one from memory, in multiplications of whole vectors
_TRANSFORM_COST = 16  # of one input or output, in multiplications
_WORTHWHILE = 0.8


@dataclass(frozen=True)
class Convolution:
    contraction: Contraction  # its rows are images, then the two axes; its depth is the channel, then the two taps
    squares: Squares


def match(node: Node, graph: Neighbours, isa: Isa) -> Match[Convolution] | None:
    for found in contractions_into(node, graph, lambda options: filter(_is_three_by_three, options[:1])):
        if not contains(found.epilogue, Reduce) and (squares := _cheapest_squares(found, isa)):
            return Match(Convolution(found, squares), found.absorbed)
    return None


def _is_three_by_three(found: Contraction) -> bool:
    """With weights in f32. The transforms would make narrower ones wide, and a sum of integers inexact."""
    if found.batch or len(found.depth) != 3 or len(found.rows) < 2 or found.sums.frozen:
        return False
    has_weights = reads_only_weights(found.right) and found.right.free == found.right.loops
    if not has_weights or found.sums.dtype is not float32 or narrowest(found.right).dtype is not float32:
        return False
    if codes_of(found.right) is not None:
        return False
    (row, column), (_, down, across) = found.rows[-2:], found.depth
    pixel = narrowest(found.left).expr
    if not isinstance(pixel, Load) or pixel.is_gather or (extent(down), extent(across)) != (TAPS, TAPS):
        return False
    slid = {down: 0, across: 0, row: row.formula + down.formula, column: column.formula + across.formula}
    return rewrite(pixel, values=slid) is pixel


def _cheapest_squares(found: Contraction, isa: Isa) -> Squares | None:
    """None unless they beat the direct way."""
    (*images, row, column), channel = found.rows, found.depth[0]
    sizes = product(map(extent, images)), extent(row), extent(column), extent(channel)
    inputs, outputs = estimate(extent(channel)), estimate(extent(found.column))
    count_of_images = sizes[0] if isinstance(sizes[0], int) else 1  # what pays for one pays for more
    weight_cost = _WEIGHT_COST * isa.lanes(float32)

    def cost(squares: Squares) -> int:
        count = count_of_images * estimate(product(squares.grid[1:]))
        return squares.points * (
            inputs * outputs * max(count, weight_cost) + count * (inputs + outputs) * _TRANSFORM_COST
        )

    best = min((Squares(side, *sizes) for side in POINTS), key=cost)
    direct = TAPS**2 * inputs * outputs * max(count_of_images * estimate(product(sizes[1:3])), weight_cost)
    return best if cost(best) < _WORTHWHILE * direct else None
