"""The points at which an affine map samples an image."""

from collections.abc import Callable, Sequence
from typing import Any


def affine_grid(
    theta: Any, lengths: Sequence[Any], align_corners: bool, arange: Callable[[Any], Any], maximum: Callable[..., Any]
) -> Any:
    """`arange` gives 0, 1, 2, ... as floats, and `maximum` the larger of two sizes, either of which may be dynamic."""
    rank = len(lengths)

    def column(number: int) -> Any:
        return theta.narrow(2, number, 1).reshape([theta.shape[0], *[1] * rank, rank])

    grid = column(rank)
    for dim, length in enumerate(lengths):
        centres = (arange(length) * 2 - (length - 1)) / maximum(length - int(align_corners), 1)
        # A point lists its coordinates innermost first.
        grid = grid + centres.to(theta.dtype).reshape([length, *[1] * (rank - dim)]) * column(rank - 1 - dim)
    return grid
