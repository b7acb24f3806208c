"""Confluir behind ONNX's standard backend interface: `from confluir.onnx import backend`."""
