"""Confluir as an execution provider of ONNX Runtime."""

from importlib.util import find_spec

if missing := [name for name in ("onnx", "onnxruntime") if find_spec(name) is None]:
    raise ModuleNotFoundError(f"confluir.ort needs {' and '.join(missing)}; install Confluir's `ort` extra")

from confluir.ort.sessions import explain, register, session

__all__ = ["explain", "register", "session"]
