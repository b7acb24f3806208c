"""Lazy tracing: eager code is recorded, and compiled when a value is needed."""

# ruff: noqa: E402
from confluir.frontends.torch_version import require_supported_torch

require_supported_torch()

from confluir.lazy.context import flush, tracing

__all__ = ["flush", "tracing"]
