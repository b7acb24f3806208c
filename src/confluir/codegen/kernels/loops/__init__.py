"""Elementwise ops, gathers, copies, reductions, pooling and normalizations: any node with an expression."""

from confluir.codegen.kernels.family import Family
from confluir.codegen.kernels.loops import build, emit, tile
from confluir.codegen.kernels.loops.kernel import LoopKernel

FAMILY = Family(LoopKernel, build.match, build.build, tile.tile, emit.emit)
