"""How many lanes a loop takes at once."""

from confluir.codegen.graph.expr import Expr, is_expensive, walk
from confluir.codegen.isa import Isa
from confluir.formula import Size

_EXPENSIVE_OP = 8
# The vectors that a loop needs to make up for a tail: one under a mask, or one that goes lane by lane.
_MASKED_TAIL, _SCALAR_TAIL = 8, 32


def cost(part: Expr) -> int:
    """Of its own operation, in simple instructions."""
    return _EXPENSIVE_OP if is_expensive(part) else 1


def vector_width(length: Size, value: Expr, isa: Isa) -> int:
    """Several registers' worth at a time, where the loop is long and the body small enough."""
    lanes, size = isa.lanes(value.dtype), sum(map(cost, walk(value)))
    long = lanes * (_MASKED_TAIL if 8 * value.dtype.itemsize in isa.masked_bits else _SCALAR_TAIL)
    for factor in (4, 2):
        fits = length % (lanes * factor) == 0 or (isinstance(length, int) and length >= long * factor)
        if fits and size * factor <= 4 * isa.registers:
            return lanes * factor
    while isinstance(length, int) and lanes >= 2 * max(length, 2):
        lanes //= 2
    return lanes
