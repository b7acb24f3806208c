"""Confluir as an execution provider of ONNX Runtime."""

from confluir.ort.sessions import explain, register, session

__all__ = ["explain", "register", "session"]
