"""LU with partial pivoting, and what follows from it: solutions, inverses and determinants."""

from typing import Any

from confluir import dtypes
from confluir.errors import UnsupportedError
from confluir.formula import Size, minimum
from confluir.ir import ops
from confluir.ir.tensor import Tensor, emit
from confluir.lowering.complex.value import Complex, imag, phase, real
from confluir.lowering.linalg.kernel_calls import ROUNDING
from confluir.lowering.registry import complex_rule, rule
from confluir.lowering.rules.matrices import parts
from confluir.lowering.rules.matrices.parts import (
    adjoint,
    batched_like,
    block_for,
    cut,
    diagonal,
    entry,
    grid,
    half_of,
    has_kernel,
    precise,
    sweep,
)
from confluir.lowering.rules.matrices.triangular import substitute

_SINGULAR = "the matrix is singular"


def pivot_size(x: Tensor) -> Tensor:
    """The measure by which LAPACK chooses pivots."""
    return abs(real(x)) + abs(imag(x)) if isinstance(x, Complex) else abs(x)


def rows_at(x: Tensor, chosen: Tensor) -> Tensor:
    """`chosen` is a column of row numbers for each matrix."""
    return emit("gather", x, -2, chosen.expand([*x.shape[:-2], chosen.shape[-2], x.shape[-1]]))


def swap_rows(x: Tensor, k: Size, other: Tensor) -> Tensor:
    rows = ops.positions(x, -2)
    return rows_at(x, other).where(rows == k, entry(x, -2, k).where(rows == other, x))


def _factor(a: Tensor) -> list[Tensor]:
    """L and U in one matrix, and the row, counted from 1, that each step swapped in."""
    return _in_halves(precise(a), block_for(minimum(*a.shape[-2:])))


def _in_halves(a: Tensor, block: int | None) -> list[Tensor]:
    """The left columns first. Their swaps and their elimination then reach the others all at once."""
    if not (half := half_of(minimum(*a.shape[-2:]), block)):
        return _column_by_column(a)
    left, right = cut(a, -1, half)
    left, early = _in_halves(left, block)
    (corner, side), (top, rest) = cut(left, -2, half), cut(rows_at(right, _row_order(early, a.shape[-2])), -2, half)
    top = substitute(corner, top, upper=False, unit=True)
    rest, late = _in_halves(_difference(rest, side @ top), block)
    side = rows_at(side, _row_order(late, side.shape[-2]))
    return [ops.cat([ops.cat([corner, top], -1), ops.cat([side, rest], -1)], -2), ops.cat([early, late + half], -1)]


def _difference(a: Tensor, b: Tensor) -> Tensor:
    """What is left of a full cancellation is rounding error, which would hide that the matrix is singular."""
    rest = a - b
    return ops.where(pivot_size(rest) < pivot_size(a) * ROUNDING, 0, rest)


def _column_by_column(a: Tensor) -> list[Tensor]:
    count = minimum(*a.shape[-2:])
    if has_kernel(a):
        lu, pivots = cut(emit("confluir.eliminate", [a], "lu"), -1, a.shape[-1])
        return [lu, pivots.reshape(a.shape[:-1]).narrow(-1, 0, count).to(dtypes.int64)]

    def step(k: Size, lu: Tensor, pivots: Tensor) -> list[Tensor]:
        rows, columns = grid(lu)
        best = emit("argmax", pivot_size(entry(lu, -1, k)).where(rows >= k, -1), -2, True)
        top, lu = rows_at(lu, best), swap_rows(lu, k, best)
        pivot = entry(top, -1, k)
        factors = entry(lu, -1, k) / pivot.where(pivot != 0, 1)
        rest = _difference(lu, factors * top)
        lu = factors.where(columns == k, rest).where((rows > k) & (columns >= k), lu)
        return [lu, (best.reshape(best.shape[:-1]) + 1).where(ops.positions(pivots, -1) == k, pivots)]

    return sweep(count, step, a, ops.full([*a.shape[:-2], count], 0, dtypes.int64))


def _row_order(pivots: Tensor, count: Size) -> Tensor:
    """A column that says which row of the matrix each row of `L @ U` is."""
    swaps = pivots.to(dtypes.int64).unsqueeze(-1) - 1
    start = ops.arange(count).unsqueeze(1).expand([*pivots.shape[:-1], count, 1])
    return sweep(pivots.shape[-1], lambda k, order: [swap_rows(order, k, entry(swaps, -2, k))], start)[0]


def _solve(lu: Tensor, pivots: Tensor, b: Tensor, left: bool, conjugated: bool) -> Tensor:
    if not left:
        return adjoint(_solve(lu, pivots, adjoint(b), True, not conjugated))
    b = batched_like(b, lu)
    order = _row_order(pivots, lu.shape[-2]).expand([*b.shape[:-1], 1])
    if not conjugated:
        return substitute(lu, substitute(lu, rows_at(b, order), upper=False, unit=True), upper=True)
    x = substitute(adjoint(lu), substitute(adjoint(lu), b, upper=False), upper=True, unit=True)
    return emit("scatter.src", x, -2, order.expand(x.shape), x)


def _outcome(a: Tensor, lu: Tensor, pivots: Tensor, checked: bool) -> list[Tensor]:
    info = parts.first_failure(diagonal(lu) == 0)
    if checked:
        parts.require_success(info, _SINGULAR)
    return [lu.to(a.dtype), pivots.to(dtypes.int32), info]


@complex_rule("aten.linalg_lu_factor_ex")
def lu_factor(a: Tensor, pivot: bool, checked: bool) -> list[Tensor]:
    if not pivot:
        raise UnsupportedError("PyTorch, too, needs pivoting on the CPU")
    lu, pivots = _factor(a)
    return _outcome(a, lu, pivots, checked)


@complex_rule("aten.lu_unpack")
def lu_unpack(lu: Tensor, pivots: Tensor, with_factors: bool, with_permutation: bool) -> list[Tensor]:
    height, count = lu.shape[-2], minimum(*lu.shape[-2:])
    permutation = lower = upper = ops.full([0], 0, lu.dtype)
    if with_permutation:
        permutation = (ops.positions(lu, -2) == _row_order(pivots, height).transpose(-1, -2)).to(lu.dtype)
    if with_factors:
        lower = emit("tril", lu.narrow(-1, 0, count), -1) + parts.identity([], height, count, lu.dtype)
        upper = emit("triu", lu.narrow(-2, 0, count), 0)
    return [permutation, lower, upper]


@complex_rule("aten.linalg_lu")
def lu_decomposition(a: Tensor, pivot: bool) -> list[Tensor]:
    lu, pivots, _ = lu_factor(a, pivot, False)
    return lu_unpack(lu, pivots, True, True)


@complex_rule("aten.linalg_lu_solve")
def lu_solve(lu: Tensor, pivots: Tensor, b: Tensor, left: bool, conjugated: bool) -> Tensor:
    return _solve(precise(lu), pivots, precise(b), left, conjugated).to(b.dtype)


def is_vector(b: Tensor, a: Tensor) -> bool:
    """Whether PyTorch takes the right-hand side for a batch of vectors."""
    return b.rank == 1 or b.shape == a.shape[:-1]


@complex_rule("aten._linalg_solve_ex")
def solve(a: Tensor, b: Tensor, left: bool, checked: bool) -> list[Tensor]:
    lu, pivots = _factor(a)
    x = _solve(lu, pivots, precise(b.unsqueeze(-1) if is_vector(b, a) else b), left, False).to(a.dtype)
    return [x.reshape(x.shape[:-1]) if is_vector(b, a) else x, *_outcome(a, lu, pivots, checked)]


@complex_rule("aten.linalg_inv_ex")
def inverse(a: Tensor, checked: bool) -> list[Tensor]:
    x, _, _, info = solve(a, parts.identity_like(a), True, checked)
    return [x, info]


def _parity(pivots: Tensor) -> Tensor:
    return 1 - (pivots != ops.positions(pivots, -1) + 1).sum(-1) % 2 * 2


def _product(x: Tensor) -> Tensor:
    return emit("prod.dim_int", x, -1, False)


@complex_rule("aten._linalg_det")
def determinant(a: Tensor) -> list[Tensor]:
    lu, pivots = _factor(a)
    return [(_product(diagonal(lu)) * _parity(pivots)).to(a.dtype), *_outcome(a, lu, pivots, False)[:2]]


complex_rule("aten.linalg_det")(lambda a: determinant(a)[0])


@complex_rule("aten._linalg_slogdet")
def log_determinant(a: Tensor) -> list[Tensor]:
    lu, pivots = _factor(a)
    factors = diagonal(lu)
    signs = phase(factors).where(factors != 0, 0) if isinstance(factors, Complex) else emit("sign", factors)
    sign, size = _product(signs) * _parity(pivots), abs(factors).log().sum(-1)
    return [sign.to(a.dtype), size.to(a.dtype.real), *_outcome(a, lu, pivots, False)[:2]]


@rule("aten._linalg_check_errors")
def check_errors(info: Tensor, function: str, *_: Any) -> list[Tensor]:
    parts.require_success(
        info, f"{function}: {'the matrix is not positive-definite' if 'cholesky' in function else _SINGULAR}"
    )
    return []
