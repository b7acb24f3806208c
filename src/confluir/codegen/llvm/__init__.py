"""Writes MLIR for LLVM: values, loops, memory, vector math, and the evaluation of expressions."""
