"""Sizes that were multiplied by a float and rounded, as in `math.floor(length * 0.5)`."""

import math
from fractions import Fraction
from functools import cache

import numpy as np

from confluir.formula.algebra import Size, maximum, minimum

_LARGEST_TRIED = 1 << 20


def scale(size: Size, times: float, over: float = 1) -> tuple[Size, Size]:
    """A formula for `floor(size * times / over)`, and the condition under which floats give the same."""
    if isinstance(size, int):
        return math.floor(size * times / over), 0
    exact = Fraction(times) / Fraction(over)
    ratio = exact.limit_denominator(_LARGEST_TRIED)
    result = size * ratio.numerator // ratio.denominator
    if ratio == exact:
        return result, 0
    # Floats mostly stray where the product should be whole: 90 * 0.7 is just below 63.
    any_size, other_sizes = _largest_that_agree(times, over, ratio)
    is_safe = maximum(any_size - size, minimum(size % ratio.denominator - 1, other_sizes - size))
    return result, minimum(size, is_safe)


@cache
def _largest_that_agree(times: float, over: float, ratio: Fraction) -> list[int]:
    """Up to which size floats round as `ratio` does: for all sizes, and for those whose product is not whole."""
    sizes = np.arange(_LARGEST_TRIED + 1)
    differs = np.floor(sizes * times / over) != sizes * ratio.numerator // ratio.denominator
    masks = differs, differs & (sizes % ratio.denominator != 0)
    return [int(mask.argmax()) - 1 if mask.any() else _LARGEST_TRIED for mask in masks]
