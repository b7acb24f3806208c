import math

import pytest
import torch
from torch import linalg

import confluir
from tests.helpers import assert_matches_eager, assert_same
from tests.lowering.samples import at_least_two

slow = pytest.mark.slow
REAL_AND_COMPLEX = [torch.float64, pytest.param(torch.complex128, marks=slow)]


def matrices(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype)


def low_rank(rows, columns, dtype=torch.float64):
    return matrices(2, rows, 2, dtype=dtype) @ matrices(2, 2, columns, dtype=dtype)


@pytest.mark.parametrize("dtype", REAL_AND_COMPLEX)
def test_factorizations_are_lapacks(dtype):
    def function(a, b):
        return linalg.lu_factor(b), linalg.solve(a, b), linalg.slogdet(a), linalg.qr(b), linalg.cholesky(a @ a.mH)

    assert_matches_eager(function, matrices(2, 5, 5, dtype=dtype), matrices(2, 5, 3, dtype=dtype))


def test_singular_and_indefinite_matrices_fail_the_call():
    executable = confluir.compile(lambda a, b: (linalg.inv(a), linalg.cholesky(b)), (torch.eye(2), torch.eye(2)))
    with pytest.raises(confluir.InputError, match=r"linalg\.inv: the matrix is singular"):
        executable(torch.tensor([[3.0, 3.0], [1.0, 1.0]]), torch.eye(2))
    with pytest.raises(confluir.InputError, match="not positive-definite"):
        executable(torch.eye(2), torch.tensor([[1.0, 2.0], [2.0, 1.0]]))
    assert_same(executable(torch.eye(2), torch.eye(2)), (torch.eye(2), torch.eye(2)))


@slow
def test_only_the_branch_that_is_taken_checks_its_matrix():
    def either(flag, a):
        return torch.cond(flag, lambda a: linalg.solve(a, a) @ a, lambda a: linalg.cholesky(a) @ a, (a,))

    yes, no, definite = torch.tensor(True), torch.tensor(False), torch.eye(3) * 2
    executable = assert_matches_eager(either, no, definite, also=[(yes, -definite)])
    with pytest.raises(confluir.InputError, match="singular"):
        executable(yes, definite * 0)
    with pytest.raises(confluir.InputError, match="not positive-definite"):
        executable(no, -definite)


@slow
def test_each_step_of_a_loop_checks_its_matrix():
    def inverses(a):
        def step(count, x):
            return count + 1, linalg.inv(x) @ a - a

        return torch.while_loop(lambda count, x: count < 2, step, (torch.tensor(0), a.clone()))

    executable = assert_matches_eager(inverses, torch.eye(3) * 3)
    with pytest.raises(confluir.InputError, match="singular"):
        executable(torch.eye(3))


@slow
def test_info_says_where_it_failed():
    a = torch.diag_embed(torch.tensor([[1.0, 2, 3], [1, 0, 0], [4, 1, -1]]))
    assert_matches_eager(lambda a: (linalg.lu_factor_ex(a), linalg.cholesky_ex(a).info, linalg.det(a)), a)


def assert_is_svd(a, left, values, right):
    count = values.shape[-1]
    assert_same(values, linalg.svdvals(a))
    assert_same((left[..., :count] * values.unsqueeze(-2)) @ right[..., :count, :], a)
    for gram in (left.mH @ left, right @ right.mH):
        assert_same(gram, torch.eye(gram.shape[-1], dtype=a.dtype).expand_as(gram))


@pytest.mark.parametrize("dtype", REAL_AND_COMPLEX)
def test_singular_vectors_are_orthonormal_at_any_rank_and_scale(dtype):
    a = matrices(2, 7, 4, dtype=dtype)
    executable = confluir.compile(linalg.svd, (a,))
    for given in (a, low_rank(7, 4, dtype), a * 1e200, a * 1e-200, a * 0, torch.ones_like(a)):
        assert_is_svd(given, *executable(given))
    with pytest.raises(confluir.InputError, match="NaN"):
        executable(a * math.nan)


@slow
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_eigenvectors_of_close_and_equal_eigenvalues(dtype):
    basis = linalg.qr(matrices(9, 9, dtype=dtype)).Q
    executable = confluir.compile(linalg.eigh, (basis,), dynamic_shapes=[dict.fromkeys((0, 1), at_least_two("n"))])
    spectra = [[1] * 9, [0] * 7 + [1, -1], [1 + k * 1e-14 for k in range(9)]]
    large = matrices(60, 60, dtype=dtype)
    for a in [large + large.mH, *((basis * torch.tensor(s, dtype=torch.float64)) @ basis.mH for s in spectra)]:
        values, vectors = executable(a.tril() + 5 * torch.ones_like(a).triu(1))
        assert_same(values, linalg.eigvalsh(a))
        assert_same((vectors * values) @ vectors.mH, a)
        assert_same(vectors.mH @ vectors, torch.eye(len(a), dtype=dtype))
        assert (vectors.gather(0, vectors.abs().argmax(0, keepdim=True)).real > 0).all()


@slow
def test_dynamic_sizes():
    def function(a, b):
        return linalg.solve(a, b), linalg.matrix_exp(a), linalg.qr(b), linalg.lu(b), linalg.pinv(b), linalg.svdvals(b)

    rows = at_least_two("rows")
    shapes = [{0: rows, 1: rows}, {0: rows, 1: at_least_two("columns")}]
    others = [(matrices(m, m), matrices(m, n)) for m, n in [(3, 2), (33, 4), (9, 7)]]
    assert_matches_eager(function, matrices(5, 5), matrices(5, 3), dynamic_shapes=shapes, also=others)


@slow
@pytest.mark.parametrize(
    ("driver", "a"), [("gelsy", low_rank(6, 4)), ("gelsd", low_rank(3, 4)), ("gels", matrices(2, 6, 4))]
)
def test_least_squares(driver, a):
    def function(a, b):
        return linalg.lstsq(a, b, 1e-10, driver=driver)

    assert_matches_eager(function, a, matrices(*a.shape[:-1], 2))


@slow
def test_a_dialect_without_loops_refuses():
    with pytest.raises(confluir.UnsupportedError, match="StableHLO"):
        confluir.capture(linalg.inv, (torch.eye(3),)).mlir("stablehlo")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_large_matrices_are_factored_in_blocks(dtype):
    def factorizations(tall, square):
        lower, info = torch.linalg.cholesky_ex(square @ square.mH + torch.eye(70), upper=True)
        return *torch.linalg.lu_factor(tall), *torch.linalg.qr(tall), lower, info, torch.linalg.solve(square, tall.mT)

    generator = torch.Generator().manual_seed(0)
    tall, square = (torch.randn(shape, dtype=dtype, generator=generator) for shape in [(2, 90, 70), (70, 70)])
    assert_matches_eager(factorizations, tall, square)


def test_a_large_system_is_solved_in_blocks():
    a = torch.randn(70, 70, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    assert_matches_eager(lambda a, b: torch.linalg.solve(a, b), a, a[:, :3].exp())


@pytest.mark.slow
def test_a_large_matrix_that_is_wide_or_has_no_factors():
    def outcomes(wide, square):
        infos = torch.linalg.cholesky_ex(square).info, torch.linalg.lu_factor_ex(square).info
        return *torch.linalg.lu_factor(wide), *torch.linalg.qr(wide, "complete"), *infos

    square = torch.eye(100, dtype=torch.float64)
    square[77, 77] = 0
    assert_matches_eager(outcomes, torch.randn(66, 80, dtype=torch.float64), square)
