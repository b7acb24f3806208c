import torch

from tests.helpers import assert_matches_eager
from tests.lowering.samples import sample


def test_unsigned_fill():
    """Upstream does not lower this."""
    assert_matches_eager(lambda: torch.full((3, 4), 200, dtype=torch.uint8))


def test_constants():
    def function(x):
        filled = [torch.zeros(2, 0), torch.ones(3, dtype=torch.bool), x.new_full((2,), -3), torch.full_like(x, 2.7)]
        return [*filled, torch.eye(3, 4), torch.linspace(-1, 2, 5), torch.tril_indices(3, 4), torch.hann_window(6)]

    assert_matches_eager(function, sample(3, dtype=torch.int8))


def test_integer_ranges_with_fractional_bounds():
    def function():
        return [torch.arange(2.1, -2.9, -1.0, dtype=torch.int64), torch.linspace(4.3, 50, 50, dtype=torch.int64)]

    assert_matches_eager(function)


def test_ranges():
    bounds = [(5,), (2, 11, 3), (7, -2, -2), (3, 3), (0, 1, 0.1), (0.5, 4), (5.0,), (1, -1, -0.3)]
    assert_matches_eager(lambda: [torch.arange(*b) for b in bounds] + [torch.arange(250, 256, dtype=torch.uint8)])


def test_ranges_with_dynamic_bounds():
    def function(x):
        n = x.shape[0]
        return [torch.arange(n), torch.arange(n, 0, -2), torch.arange(-n, n, dtype=x.dtype), torch.arange(0, n, 0.25)]

    assert_matches_eager(function, sample(4), dynamic_shapes={"x": {0: "n"}}, also=[(sample(7),), (sample(12),)])
