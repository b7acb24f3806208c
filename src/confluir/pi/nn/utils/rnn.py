"""Batches of sequences. Packed ones are not supported."""

from collections.abc import Sequence
from functools import reduce

from confluir.pi.core.errors import require_one_of
from confluir.pi.core.ops import aten
from confluir.pi.core.sizes import sym_max
from confluir.pi.core.tensor import Tensor
from confluir.pi.functions.arranging import stack


def pad_sequence(
    sequences: Sequence[Tensor], batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Tensor:
    require_one_of("padding_side", padding_side, ["left", "right"])
    longest = reduce(sym_max, (x.size(0) for x in sequences))

    def padded(x: Tensor) -> Tensor:
        amounts = [0, longest - x.size(0)] if padding_side == "right" else [longest - x.size(0), 0]
        return aten.constant_pad_nd(x, [0, 0] * (x.ndim - 1) + amounts, padding_value)

    return stack([padded(x) for x in sequences], int(not batch_first))
