"""Lazy tracing: eager code is recorded, and compiled when a value is needed."""

from confluir.lazy.context import flush, tracing

__all__ = ["flush", "tracing"]
