"""Winograd's minimal filtering for 3x3 convolutions: when it pays, and its matrices.

A square of `m * m` outputs takes `(m + 2)**2` multiplications for each pair of channels, and not `9 * m * m`. Inputs
and weights are seen as polynomials, evaluated at a few points, multiplied there, and interpolated.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from confluir import dtypes
from confluir.codegen.graph import expr
from confluir.codegen.graph.contractions import Contraction
from confluir.codegen.graph.expr import Expr, loads
from confluir.codegen.graph.folding import apply
from confluir.codegen.graph.rewriting import rewrite
from confluir.codegen.isa import Isa
from confluir.codegen.kernels.loops.build import flatten, offset
from confluir.formula import Size, Symbol, ceildiv, coefficient, estimate, extent, loop_symbols, product

TAPS = 3
# Infinity is the last point. Reciprocal ones near 1 round far less than the customary 1 and 2.
_POINTS = {2: (0, 1, -1), 4: (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)}
_WEIGHT_COST = 2  # of reading one from memory, in multiplications of whole vectors
_TRANSFORM_COST = 40  # of one input or output, in multiplications
_WORTHWHILE = 0.8

Matrix = tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class Matrices:
    inputs: Matrix
    weights: Matrix
    outputs: Matrix


@dataclass(frozen=True)
class Squares:
    """How a convolution's output is cut into squares, and where its input lies."""

    side: int
    images: Size
    height: Size
    width: Size
    channels: Size
    strides: tuple[Size, Size]  # of the input's rows and columns

    @property
    def points(self) -> int:
        return (self.side + TAPS - 1) ** 2

    @property
    def grid(self) -> tuple[Size, Size, Size]:
        return self.images, ceildiv(self.height, self.side), ceildiv(self.width, self.side)


@cache
def matrices(side: int) -> Matrices:
    points = _POINTS[side]
    products = [np.poly([other for other in points if other != point]) for point in (*points, None)]
    inputs = [[*row[::-1], 0][: len(points) + 1] for row in products]
    weights = [
        [point**k / float(np.polyval(row, point)) for k in range(TAPS)]
        for point, row in zip(points, products, strict=False)
    ]
    outputs = [[*(point**k for point in points), k == side - 1] for k in range(side)]
    return Matrices(_tidy(inputs), _tidy([*weights, [0, 0, 1]]), _tidy(outputs))


def _tidy(rows: Sequence[Sequence[float]]) -> Matrix:
    """Zeros and ones become exact, since they cost no multiplication."""
    return tuple(tuple(round(float(x), 12) for x in row) for row in rows)


def recognize(stage: Contraction, isa: Isa) -> tuple[Squares, tuple[Symbol, Symbol, Symbol]] | None:
    """The cheapest squares, if any beat the direct way; and the variables of the channel and of the two taps."""
    left = flatten(stage.left)
    is_plain = left.op == "load" and not left.children and left.dtype is dtypes.float32 and not stage.batch
    if not is_plain or len(stage.depth) != 3 or len(stage.rows) < 2 or stage.output.frozen:
        return None
    *images, row, column = stage.rows
    channel, down, across = stage.depth
    steps = {v: coefficient(offset(left), v) for v in (*stage.depth, row, column)}
    slides = all(extent(tap) == TAPS and steps[tap] == steps[v] for tap, v in ((down, row), (across, column)))
    strides = tuple(step for step in (steps[row], steps[column]) if step is not None and not loop_symbols(step))
    is_frozen = all(load.detail.buffer.frozen for load in loads(stage.right)) and stage.right.free == stage.right.loops
    if not slides or steps[channel] != 1 or len(strides) != 2 or not is_frozen or _is_whole(stage.right):
        return None

    sizes = product(map(extent, images)), extent(row), extent(column), extent(channel)
    inputs, outputs = estimate(extent(channel)), estimate(extent(stage.column))
    count_of_images = sizes[0] if isinstance(sizes[0], int) else 1  # what pays for one pays for more
    weight_cost = _WEIGHT_COST * isa.lanes(left.dtype)

    def cost(squares: Squares) -> int:
        count = count_of_images * estimate(product(squares.grid[1:]))
        return squares.points * (
            inputs * outputs * max(count, weight_cost) + count * (inputs + outputs) * _TRANSFORM_COST
        )

    best = min((Squares(side, *sizes, strides) for side in _POINTS), key=cost)
    direct = TAPS**2 * inputs * outputs * max(count_of_images * estimate(product(sizes[1:3])), weight_cost)
    return (best, (channel, down, across)) if cost(best) < _WORTHWHILE * direct else None


def _is_whole(weight: Expr) -> bool:
    """Whether it is an integer in a float. Sums of such products are exact, and quantized models count on that."""
    if weight.op == "load":
        return weight.detail.buffer.expr is not None and _is_whole(weight.detail.buffer.expr)
    if weight.op == "constant":
        return float(weight.detail).is_integer()
    if weight.op in ("arith.addf", "arith.subf"):
        return all(map(_is_whole, weight.args))
    return weight.op in ("arith.sitofp", "arith.uitofp")


def transformed(weight: Expr, taps: Sequence[Symbol], point: Symbol, side: int) -> Expr:
    """The weight at `point`, which counts through the square of points."""
    table, span = matrices(side).weights, side + TAPS - 1
    for tap, position in zip(taps, (point.formula // span, point.formula % span), strict=True):
        total = expr.constant(0, weight.dtype)
        for number in range(TAPS):
            factor = expr.constant(table[0][number], weight.dtype)
            for row in range(1, span):
                factor = expr.when(expr.holds(position - row), expr.constant(table[row][number], weight.dtype), factor)
            term = apply("arith.mulf", weight.dtype, (factor, rewrite(weight, values={tap: number})))
            total = apply("arith.addf", weight.dtype, (term, total))
        weight = total
    return weight
