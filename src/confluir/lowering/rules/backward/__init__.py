"""The ops of backward passes, in terms of forward ones, so that they reach the same kernels."""

from confluir.lowering.rules.backward import attention, convolution, lookups, normalization, pooling

__all__ = ["attention", "convolution", "lookups", "normalization", "pooling"]
