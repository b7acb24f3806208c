"""Captures pi modules and functions."""

from confluir.pi.capture.tracing import capture_callable

__all__ = ["capture_callable"]
