"""Shorthands for kernels under test."""

import helion

import confluir.helion  # noqa: F401 (registers the backend)


def kernel(*block_sizes, static_shapes=True, **config):
    """A kernel with these block sizes, which the tests pick so that they do not divide the lengths."""
    chosen = helion.Config(block_sizes=list(block_sizes), **config) if block_sizes else None
    return helion.kernel(backend="confluir", config=chosen, static_shapes=static_shapes)
