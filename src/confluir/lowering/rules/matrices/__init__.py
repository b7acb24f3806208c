"""Factorizations and solvers for batches of real or complex matrices.

Each is a loop whose steps update a whole matrix under a mask, so sizes may be dynamic and the code does not grow with
them. All compute in f64.
"""

from confluir.lowering.rules.matrices import cholesky, exponential, lu, qr, spectral, triangular

__all__ = ["cholesky", "exponential", "lu", "qr", "spectral", "triangular"]
