"""A sort as loops, its division into tasks, and the memory that each needs."""

from dataclasses import dataclass

from confluir.codegen.graph.expr import Expr, Load
from confluir.codegen.isa import Isa
from confluir.codegen.kernels.ordered import RowTiling, divide_rows
from confluir.codegen.kernels.steps import Fused
from confluir.formula import Size, Symbol, ceildiv, extent, maximum, minimum

DIGIT_BITS = 11  # at most
COUNTERS = 1 << DIGIT_BITS
_LEAST_CAPACITY = 64
_COST_OF_A_KEY = 4  # in elements of a scan


@dataclass(frozen=True)
class SortKernel(Fused):
    rows: tuple[Symbol, ...]
    along: Symbol
    kept: Size  # how many of the first places are wanted
    key: Expr  # a signed integer; equal ones keep their order
    destination: Load  # the start of a row


@dataclass(frozen=True)
class SortTiling(RowTiling):
    """The scratch memory has the counters, and then the places and the keys, each twice, with `room` entries."""

    capacity: Size = 0  # how many candidates are gathered before they are sorted
    room: Size = 0


def tile(kernel: SortKernel, isa: Isa) -> SortTiling:
    length, lanes = extent(kernel.along), isa.lanes(kernel.key.dtype)
    width = lanes if isinstance(length, int) and length <= lanes else 2 * lanes
    capacity = length
    if kernel.kept != length:
        capacity = minimum(ceildiv(maximum(2 * kernel.kept, _LEAST_CAPACITY), width) * width, length)
    room = capacity + 2 * width  # for one more vector of candidates, and for a load that runs past them
    tasks, chunk = divide_rows(kernel.rows, length * _COST_OF_A_KEY)
    scratch_bytes = 8 * COUNTERS + 2 * room * (8 + kernel.key.dtype.itemsize)
    return SortTiling(chunk, width, capacity, room, tasks=tasks, scratch_bytes=scratch_bytes)
