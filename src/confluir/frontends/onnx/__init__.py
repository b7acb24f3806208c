"""From ONNX to the torch dialect, written with the op builder. Nothing here imports torch."""

from confluir.frontends.onnx import ops  # noqa: F401 (importing it registers the converters)
from confluir.frontends.onnx.capture import capture_model
from confluir.frontends.onnx.files import load
from confluir.frontends.onnx.known import NeedsExampleError
from confluir.frontends.onnx.registry import why_unsupported

__all__ = ["NeedsExampleError", "capture_model", "load", "why_unsupported"]
