"""Aten ops in terms of simpler ones, a module for each family. Importing a module registers its rules."""

from confluir.lowering.rules import (
    attention,
    creation,
    elementwise,
    indexing,
    linear,
    normalization,
    reductions,
    sizes,
    views,
)

__all__ = [
    "attention",
    "creation",
    "elementwise",
    "indexing",
    "linear",
    "normalization",
    "reductions",
    "sizes",
    "views",
]
