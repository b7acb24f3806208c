"""The primitive aten ops in linalg.

Upstream lowers these too, but it reads unsigned values as signed, mishandles NaN, checks few indices and loses
track of which dynamic sizes are equal. Importing a module registers its rules.
"""

from confluir.lowering.linalg import (
    contractions,
    elementwise,
    indexing,
    kernel_calls,
    movement,
    pooling,
    reductions,
    segments,
    sequential,
    sorting,
)

__all__ = [
    "contractions",
    "elementwise",
    "indexing",
    "kernel_calls",
    "movement",
    "pooling",
    "reductions",
    "segments",
    "sequential",
    "sorting",
]
