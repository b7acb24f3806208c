"""Cholesky's factorization, and the solvers that take its result."""

from confluir.formula import Size
from confluir.ir import ops
from confluir.ir.tensor import Tensor, emit
from confluir.lowering.complex.value import real
from confluir.lowering.registry import complex_rule
from confluir.lowering.rules.matrices import parts
from confluir.lowering.rules.matrices.parts import (
    adjoint,
    cut,
    diagonal,
    entry,
    grid,
    half_of,
    has_kernel,
    precise,
    sweep,
    triangular_block,
)
from confluir.lowering.rules.matrices.triangular import substitute


def _step(k: Size, a: Tensor) -> list[Tensor]:
    """A matrix whose pivot is not positive stays as it is from then on, as in LAPACK."""
    rows, columns = grid(a)
    column = entry(a, -1, k)
    has_failed = (~(real(diagonal(a)) > 0) & (columns <= k)).sum(-1, keepdim=True).unsqueeze(-1) > 0
    root = real(entry(column, -2, k)).sqrt()
    scaled = (column / root).where(rows != k, root)
    return [scaled.where(columns == k, a - scaled * adjoint(scaled)).where((columns >= k) & ~has_failed, a)]


def _factor(a: Tensor, block: int | None) -> Tensor:
    """What lies above the diagonal has no meaning, before or after."""
    if not (half := half_of(a.shape[-1], block)):
        return emit("confluir.eliminate", [a], "cholesky") if has_kernel(a) else sweep(a.shape[-1], _step, a)[0]
    (corner, unused), (side, rest) = (cut(rows, -1, half) for rows in cut(a, -2, half))
    corner = _factor(corner, block)
    side = adjoint(substitute(corner, adjoint(side), upper=False))
    rest = _factor(rest - side @ adjoint(side), block)
    return ops.cat([ops.cat([corner, unused], -1), ops.cat([side, rest], -1)], -2)


@complex_rule("aten.linalg_cholesky_ex")
def cholesky(a: Tensor, upper: bool, checked: bool) -> list[Tensor]:
    factored = _factor(precise(adjoint(a) if upper else a), triangular_block(a))
    info = parts.first_failure(~(real(diagonal(factored)) > 0))
    if checked:
        parts.require_success(info, "the matrix is not positive-definite")
    lower = emit("tril", factored, 0).to(a.dtype)
    return [adjoint(lower) if upper else lower, info]


complex_rule("aten.cholesky")(lambda a, upper: cholesky(a, upper, True)[0])


@complex_rule("aten.cholesky_solve")
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool) -> Tensor:
    lower = precise(adjoint(factor) if upper else factor)
    return substitute(adjoint(lower), substitute(lower, precise(b), upper=False), upper=True).to(b.dtype)


@complex_rule("aten.cholesky_inverse")
def cholesky_inverse(factor: Tensor, upper: bool) -> Tensor:
    parts.require_success(diagonal(factor) == 0, "the factor has a zero on its diagonal")
    return cholesky_solve(parts.identity_like(factor), factor, upper)
