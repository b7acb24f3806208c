"""The ops of backward passes, in terms of forward ones, so that they reach the same kernels."""

from confluir.lowering.rules.backward import (
    activations,
    attention,
    convolution,
    distances,
    grid_sample,
    lookups,
    normalization,
    pooling,
    resizing,
)

__all__ = [
    "activations",
    "attention",
    "convolution",
    "distances",
    "grid_sample",
    "lookups",
    "normalization",
    "pooling",
    "resizing",
]
