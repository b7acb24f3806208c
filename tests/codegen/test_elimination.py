"""The kernels for LU, Cholesky's factorization and triangular systems."""

import math

import pytest
import torch
from torch import linalg

import confluir
from tests.helpers import assert_matches_eager, assert_matches_plain_loops, assert_same, kernel_kinds
from tests.lowering.samples import at_least_two

slow = pytest.mark.slow


def system(*batch, side, columns):
    """A matrix that needs pivots, one that is positive-definite, and a right-hand side."""
    a, b = (torch.randn(*batch, side, count, dtype=torch.float64) for count in (side, columns))
    return a, a @ a.mT / max(side, 1) + torch.eye(side), b


def eliminations(a, definite, b):
    solutions = [
        linalg.solve_triangular(definite, b, upper=upper, unitriangular=unit)
        for upper in (False, True)
        for unit in (False, True)
    ]
    return *linalg.lu_factor(a), *linalg.lu_factor(b), linalg.cholesky(definite), solutions


@pytest.mark.parametrize(
    ("batch", "side", "columns"),
    [
        pytest.param((), 1, 1, marks=slow),
        ((300,), 4, 4),
        pytest.param((2, 3), 7, 1, marks=slow),
        pytest.param((), 9, 75, marks=slow),
        pytest.param((2,), 45, 3, marks=slow),
        pytest.param((), 0, 3, marks=slow),
    ],
)
def test_fixed_sizes(batch, side, columns):
    assert_matches_eager(eliminations, *system(*batch, side=side, columns=columns))


@slow
def test_dynamic_sizes_on_each_target():
    batch, side, columns = map(at_least_two, ("batch", "side", "columns"))
    shapes = [{0: batch, 1: side, 2: last} for last in (side, side, columns)]
    others = [system(n, side=m, columns=k) for n, m, k in [(2, 2, 2), (70, 8, 9), (2, 33, 16), (2, 16, 70)]]
    example = system(3, side=12, columns=10)
    executable = assert_matches_plain_loops(eliminations, *example, dynamic_shapes=shapes, also=others)
    assert {"lu", "cholesky", "substitution"} <= set(kernel_kinds(executable))


@slow
def test_dynamic_sizes_of_0_and_1():
    shapes = [{0: "side", 1: last} for last in ("side", "side", "columns")]
    others = [system(side=m, columns=k) for m, k in [(1, 1), (0, 2), (3, 0), (20, 1), (1, 20), (20, 20)]]
    assert_matches_eager(eliminations, *system(side=5, columns=3), dynamic_shapes=shapes, also=others)


def test_the_other_triangle_is_not_read():
    def function(a, b):
        return linalg.cholesky(a), linalg.solve_triangular(a, b, upper=False)

    _, a, b = system(side=11, columns=2)
    assert_matches_eager(function, a + torch.full_like(a, math.nan).triu(1), b)


@pytest.mark.parametrize("bad", [0, -1, math.nan])
def test_cholesky_names_the_first_bad_pivot(bad):
    a = system(11, side=11, columns=1)[1]
    for place in range(11):
        a[place, place, place] = bad
    executable = confluir.compile(lambda a: linalg.cholesky_ex(a).info, (a,))
    assert_same(executable(a), torch.arange(1, 12, dtype=torch.int32))


def test_lu_takes_the_first_of_equal_pivots_and_passes_over_zeros():
    a = torch.eye(12, dtype=torch.float64)
    a[3, 0], a[9, 0], a[5, 5] = -2, 2, 0
    assert_matches_eager(lambda a: tuple(linalg.lu_factor_ex(a)), a)


@slow
def test_matrices_that_are_too_large_for_one_kernel():
    def function(a, b):
        factor = linalg.cholesky(a)
        return factor, torch.cholesky_solve(b, factor)

    executable = assert_matches_eager(function, *system(side=1030, columns=3)[1:])
    assert "matmul" in kernel_kinds(executable)
