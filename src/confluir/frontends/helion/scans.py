"""Scans and reductions with the user's own combine function, which works on whole tiles in log2(n) rounds."""

from collections.abc import Callable, Sequence

from confluir import dtypes
from confluir.formula import Size
from confluir.frontends.helion.loops import Carried, Loops
from confluir.ir import ops
from confluir.ir.tensor import Tensor, emit


def scan(
    loops: Loops, combine: Callable[[Carried, Carried], Carried], inputs: Carried, dim: int, length: Size, reverse: bool
) -> Sequence[Tensor]:
    """In each round every element takes in the one `distance` before it. Only the first `length` lanes are real."""
    lanes = ops.arange(inputs[0].shape[dim])

    def one_round(carried: Carried) -> Carried:
        distance, *current = carried
        partner = lanes + distance if reverse else lanes - distance
        exists = (partner >= 0) & (partner < length)
        earlier = [emit("index_select", x, dim, partner.where(exists, lanes)) for x in current]
        exists = exists.reshape(lanes.shape + (1,) * (inputs[0].rank - 1 - dim))
        merged = [new.to(x.dtype).where(exists, x) for new, x in zip(combine(earlier, current), current, strict=True)]
        return [distance * 2, *merged]

    return loops.repeat([ops.full((), 1, dtypes.int64), *inputs], lambda carried: carried[0] < length, one_round)[1:]
