"""LU, Cholesky's factorization and triangular systems, for small matrices and for the blocks of large ones."""

from confluir.codegen.kernels.elimination import build, emit, kernel
from confluir.codegen.kernels.family import Family

FAMILY = Family(kernel.EliminationKernel, build.match, build.build, kernel.tile, emit.emit)
