"""Two contractions with a softmax between them, as one kernel that never stores the scores."""

from confluir.codegen.kernels.attention import build, emit, match, tile
from confluir.codegen.kernels.attention.kernel import AttentionKernel
from confluir.codegen.kernels.family import Family

FAMILY = Family(AttentionKernel, match.match, build.build, tile.tile, emit.emit)
