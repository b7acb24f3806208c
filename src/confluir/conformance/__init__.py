"""Qualifies a compiler and its runtime against PyTorch and ONNX. Running a bundle needs NumPy alone."""

from confluir.conformance.own_cases import case

__all__ = ["case"]
