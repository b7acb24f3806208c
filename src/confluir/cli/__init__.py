"""The `confluir` command. Its modules import torch and MLIR only when they need them, so that `--help` is quick."""

from confluir.cli.dispatch import main

__all__ = ["main"]
