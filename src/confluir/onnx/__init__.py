"""Confluir behind ONNX's standard backend interface: `from confluir.onnx import backend`."""

from confluir.errors import require_extra

require_extra("onnx", "onnx")
