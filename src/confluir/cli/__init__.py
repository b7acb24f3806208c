"""The `confluir` command. Its modules import torch and MLIR only when they need them, so that `--help` is quick."""

from confluir.cli.dispatch import helion_opt, main

__all__ = ["helion_opt", "main"]
