"""The torch.export frontend. Start with `callables.py`, which takes a module or a function through the folders."""

# ruff: noqa: E402
from confluir.frontends.torch_version import require_supported_torch

require_supported_torch()

from confluir.frontends.torch.callables import capture_callable
from confluir.frontends.torch.exported import capture_exported, load_exported

__all__ = ["capture_callable", "capture_exported", "load_exported"]
