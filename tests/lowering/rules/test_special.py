from functools import partial

import mpmath
import pytest
import torch

import confluir
from tests.helpers import assert_matches_eager
from tests.lowering.samples import all_pairs, special

SPECIAL = torch.special


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (torch.erfc, torch.linspace(-6, 26, 257)),
        (torch.special.erfcx, torch.linspace(-5, 60, 257)),
        (torch.i0, torch.linspace(-30, 80, 257)),
        (torch.erfinv, torch.cat([torch.linspace(-1, 1, 101), 1 - torch.logspace(-7, -2, 9), torch.tensor([1e-20])])),
        (torch.lgamma, torch.cat([torch.linspace(-9.03, 30, 257), torch.tensor([1e-20, 1e20, -3, 2])])),
        (torch.digamma, torch.cat([torch.linspace(-9.03, 30, 257), torch.tensor([1e-20, 1e20, -3])])),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_relative_accuracy_over_the_whole_range(function, x):
    x = torch.cat([x, special()])
    single, double = confluir.compile(lambda x: [function(x), function(x.double())], (x,))(x)
    expected = function(x.double())
    torch.testing.assert_close(double, expected, rtol=1e-10, atol=0, equal_nan=True)
    torch.testing.assert_close(single, expected.float(), rtol=3e-7, atol=1e-44, equal_nan=True)


def test_hypot_does_not_overflow():
    assert_matches_eager(torch.hypot, *all_pairs(special() * 1e30))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "exact", "low", "high"),
    [
        *((getattr(SPECIAL, f"bessel_j{n}"), partial(mpmath.besselj, n), -40, 40) for n in (0, 1)),
        *((getattr(SPECIAL, f"bessel_y{n}"), partial(mpmath.bessely, n), 0.01, 40) for n in (0, 1)),
        *((getattr(SPECIAL, f"modified_bessel_k{n}"), partial(mpmath.besselk, n), 0.01, 9) for n in (0, 1)),
        (SPECIAL.i1e, lambda x: mpmath.besseli(1, x) * mpmath.exp(-abs(x)), -50, 50),
        (SPECIAL.airy_ai, mpmath.airyai, -20, 8),
        (SPECIAL.ndtri, lambda p: mpmath.erfinv(2 * mpmath.mpf(p) - 1) * mpmath.sqrt(2), 1e-9, 0.9999),
        (partial(torch.polygamma, 1), partial(mpmath.polygamma, 1), -7.03, 30),
        (partial(torch.polygamma, 4), partial(mpmath.polygamma, 4), -7.03, 30),
        (lambda x: torch.igamma(x, x * 1.01), lambda x: mpmath.gammainc(x, 0, x * 1.01, regularized=True), 0.01, 3e4),
        (lambda x: torch.igammac(x * 0 + 2.5, x), lambda x: mpmath.gammainc(2.5, x, regularized=True), 0, 20),
    ],
)
def test_against_exact_values(function, exact, low, high):
    """Eager's Bessel functions and trigamma are good to only about seven digits."""
    x = torch.linspace(low, high, 61, dtype=torch.float64)
    with mpmath.workdps(30):
        expected = x.new_tensor([float(exact(point)) for point in x.tolist()])
    torch.testing.assert_close(confluir.compile(lambda x: function(x), (x,))(x), expected, rtol=1e-10, atol=1e-11)


@pytest.mark.slow
@pytest.mark.parametrize("names", [["gammainc", "gammaincc", "zeta"], [n for n in dir(SPECIAL) if "polynomial" in n]])
def test_edges_of_the_binary_functions(names):
    x, y = all_pairs(special()[3:] if len(names) > 3 else special())
    results = confluir.compile(lambda x, y: {name: getattr(SPECIAL, name)(x, y) for name in names}, (x, y))(x, y)
    expected = {name: getattr(SPECIAL, name)(x, y) for name in names}
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-5, equal_nan=True)


def test_neighbours_and_exponents_of_floats():
    def function(x, y):
        return [(x.to(dtype).nextafter(y.to(dtype)), x.to(dtype).frexp()) for dtype in (torch.half, torch.double)]

    x, y = all_pairs(torch.cat([special(torch.float64), torch.tensor([5e-324], dtype=torch.float64)]))
    torch.testing.assert_close(confluir.compile(function, (x, y))(x, y), function(x, y), rtol=0, atol=0, equal_nan=True)
