"""An elimination as loops, and its division into tasks."""

from dataclasses import dataclass

from confluir.codegen.graph.expr import Expr, Load
from confluir.codegen.isa import Isa
from confluir.codegen.kernels.ordered import RowTiling, divide_rows
from confluir.codegen.kernels.steps import Fused
from confluir.codegen.llvm.widths import vector_width
from confluir.dtypes import float64
from confluir.formula import Size, Symbol, ceildiv, estimate, extent

_SHORTEST_VECTOR = 8  # on shorter columns, each step of LU would wait for the stores of the one before
_GROUP, _VECTORS = 4, 2  # rows, and registers for each: enough sums to hide their latency
_TERMS_PER_ELEMENT = 16  # that cost as much as one element of a scan


@dataclass(frozen=True)
class Terms(Fused):
    """What each earlier row of the result takes away from an entry: `factor * solved`."""

    earlier: Symbol
    factor: Expr
    solved: Load


@dataclass(frozen=True)
class EliminationKernel(Fused):
    method: str  # lu, cholesky or substitution
    batch: tuple[Symbol, ...]
    row: Symbol
    column: Symbol
    entry: Expr
    destination: Load
    terms: Terms | None = None  # for all but LU
    divisor: Expr | None = None  # of a row, in a substitution
    pivot: Load | None = None  # where LU notes the swap for a row


@dataclass(frozen=True)
class EliminationTiling(RowTiling):
    group: int = 1  # of rows
    divides_columns: bool = False  # among tasks, as well as the batch
    is_unrolled: bool = False
    stride: Size = 0  # from one column to the next, in the scratch memory of LU


def tile(kernel: EliminationKernel, isa: Isa) -> EliminationTiling:
    height, length, lanes = extent(kernel.row), extent(kernel.column), isa.lanes(float64)
    column_work = height * (height // _TERMS_PER_ELEMENT + 1)
    tasks, chunk = divide_rows(kernel.batch, column_work * length)
    if kernel.method == "lu":
        width = 2 * lanes if estimate(height) > _SHORTEST_VECTOR else 0
        stride = (ceildiv(height, width) + 1) * width if width else height  # with room for a vector past the end
        is_unrolled = not width and isinstance(height * length, int) and estimate(length) <= _SHORTEST_VECTOR
        return EliminationTiling(
            chunk, width, is_unrolled=is_unrolled, stride=stride, tasks=tasks, scratch_bytes=8 * stride * length
        )
    width = 0 if length == 1 else vector_width(length, kernel.destination, isa)
    width = min(width * (1 if isinstance(length, int) else 2), _VECTORS * lanes)
    if kernel.method == "cholesky" or estimate(length) <= max(width, 1):
        return EliminationTiling(chunk, width, _GROUP, tasks=tasks)
    tasks, chunk = divide_rows([*kernel.batch, kernel.column], column_work, width)
    return EliminationTiling(chunk, width, _GROUP, divides_columns=True, tasks=tasks)
