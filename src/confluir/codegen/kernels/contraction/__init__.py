"""Matrix products and convolutions."""

from confluir.codegen.kernels.contraction import build, emit, tile
from confluir.codegen.kernels.contraction.kernel import ContractionKernel
from confluir.codegen.kernels.family import Family

FAMILY = Family(ContractionKernel, build.match, build.build, tile.tile, emit.emit)
