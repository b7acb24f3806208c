"""Winograd's minimal filtering for 3x3 convolutions: its matrices.

A square of `m * m` outputs takes `(m + 2)**2` multiplications for each pair of channels, and not `9 * m * m`. Inputs
and weights are seen as polynomials, evaluated at a few points, multiplied there, and interpolated.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

TAPS = 3
# Infinity is the last point. Reciprocal ones near 1 round far less than the customary 1 and 2.
POINTS = {2: (0, 1, -1), 4: (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)}

Matrix = tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class Matrices:
    inputs: Matrix
    weights: Matrix
    outputs: Matrix


@cache
def matrices(side: int) -> Matrices:
    points = POINTS[side]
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
