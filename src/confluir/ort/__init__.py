"""Confluir as an execution provider of ONNX Runtime."""

from confluir.errors import require_extra

require_extra("ort", "onnx", "onnxruntime")

from confluir.ort.sessions import explain, register, session  # noqa: E402

__all__ = ["explain", "register", "session"]
