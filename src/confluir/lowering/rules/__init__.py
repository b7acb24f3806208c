"""Aten ops in terms of simpler ones, a module for each family. Importing a module registers its rules."""

from confluir.lowering.rules import (
    attention,
    creation,
    elementwise,
    embedding,
    grid_sample,
    indexing,
    linear,
    normalization,
    pooling,
    recurrent,
    reductions,
    resizing,
    searching,
    sizes,
    special,
    views,
)

__all__ = [
    "attention",
    "creation",
    "elementwise",
    "embedding",
    "grid_sample",
    "indexing",
    "linear",
    "normalization",
    "pooling",
    "recurrent",
    "reductions",
    "resizing",
    "searching",
    "sizes",
    "special",
    "views",
]
