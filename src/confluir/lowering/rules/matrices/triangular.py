"""Substitution in triangular systems."""

from confluir.formula import Size
from confluir.ir import ops
from confluir.ir.tensor import Tensor, emit
from confluir.lowering.registry import complex_rule
from confluir.lowering.rules.matrices.parts import (
    batched_like,
    cut,
    entry,
    half_of,
    has_kernel,
    precise,
    sweep,
    triangular_block,
)


def substitute(a: Tensor, b: Tensor, *, upper: bool, unit: bool = False) -> Tensor:
    """`x` such that `a @ x == b`. The other triangle is not read, nor is the diagonal if it is `unit`."""
    return _in_halves(a, batched_like(b, a), upper, unit, triangular_block(a, b))


def _in_halves(a: Tensor, b: Tensor, upper: bool, unit: bool, block: int | None) -> Tensor:
    if not (half := half_of(a.shape[-1], block)):
        return _row_by_row(a, b, upper, unit)
    quarters, sides = [cut(rows, -1, half) for rows in cut(a, -2, half)], list(cut(b, -2, half))
    first, second = (1, 0) if upper else (0, 1)
    sides[first] = _in_halves(quarters[first][first], sides[first], upper, unit, block)
    rest = sides[second] - quarters[second][first] @ sides[first]
    sides[second] = _in_halves(quarters[second][second], rest, upper, unit, block)
    return ops.cat(sides, -2)


def _row_by_row(a: Tensor, b: Tensor, upper: bool, unit: bool) -> Tensor:
    if has_kernel(a, b):
        return emit("confluir.eliminate", [b, batched_like(a, b)], "unit " * unit + ("upper" if upper else "lower"))
    count = a.shape[-1]

    def step(number: Size, x: Tensor) -> list[Tensor]:
        k, rows = count - 1 - number if upper else number, ops.positions(x, -2)
        column = entry(a, -1, k)
        found = entry(x, -2, k) if unit else entry(x, -2, k) / entry(column, -2, k)
        return [(x - column * found).where(rows < k if upper else rows > k, found.where(rows == k, x))]

    return sweep(count, step, b)[0]


@complex_rule("aten.linalg_solve_triangular")
def solve_triangular(a: Tensor, b: Tensor, upper: bool, left: bool, unit: bool) -> Tensor:
    if not left:
        return solve_triangular(a.transpose(-1, -2), b.transpose(-1, -2), not upper, True, unit).transpose(-1, -2)
    return substitute(precise(a), precise(b), upper=upper, unit=unit).to(b.dtype)


@complex_rule("aten.triangular_solve")
def triangular_solve(b: Tensor, a: Tensor, upper: bool, transposed: bool, unit: bool) -> list[Tensor]:
    return [
        solve_triangular(a.transpose(-1, -2) if transposed else a, b, upper != transposed, True, unit),
        batched_like(a, b),
    ]
