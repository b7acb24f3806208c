"""The torch.export frontend."""

from confluir.frontends.torch.export import capture_callable
from confluir.frontends.torch.exported import capture_exported, load_exported

__all__ = ["capture_callable", "capture_exported", "load_exported"]
