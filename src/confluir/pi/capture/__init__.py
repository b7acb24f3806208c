"""Captures pi modules and functions."""

from confluir.pi.capture.tracing import capture_callable, example_call

__all__ = ["capture_callable", "example_call"]
