import pytest
import torch

import confluir
from tests.helpers import assert_matches_eager
from tests.lowering.samples import all_pairs, special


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
