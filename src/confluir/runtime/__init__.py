"""Loads native code, checks inputs and makes the call. Imports neither MLIR nor torch."""
