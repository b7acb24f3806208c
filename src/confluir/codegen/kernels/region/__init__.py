"""Loops and branches over tensors. Each body is planned like a whole function."""

from confluir.codegen.kernels.family import Family
from confluir.codegen.kernels.region import build, emit

FAMILY = Family(build.RegionKernel, build.match, build.build, build.tile, emit.emit)
