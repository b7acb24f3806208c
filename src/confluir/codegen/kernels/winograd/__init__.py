"""3x3 convolutions by Winograd's minimal filtering."""

from confluir.codegen.kernels.family import Family
from confluir.codegen.kernels.winograd import build, emit, match, tile
from confluir.codegen.kernels.winograd.kernel import WinogradKernel

FAMILY = Family(WinogradKernel, match.match, build.build, tile.tile, emit.emit)
