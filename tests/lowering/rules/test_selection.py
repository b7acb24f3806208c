import pytest
import torch

import confluir
from tests.helpers import assert_matches_eager


def test_sizes_follow_the_data():
    def select(x, weight):
        kept = x[x[:, 0] > 0]
        return x.nonzero(), x.masked_select(x > 0.5), (kept @ weight).softmax(-1), x[:, x[0] < 0], kept.shape[0]

    x, weight = torch.randn(7, 5).round(), torch.randn(5, 9)
    others = [(y, weight) for y in (torch.zeros(7, 5), torch.ones(3, 5), torch.randn(900, 5))]
    assert_matches_eager(select, x, weight, dynamic_shapes={"x": {0: "rows"}}, also=others)


def test_counting_ops():
    def count(x):
        rows = x.reshape(6, 2)
        return (
            torch.unique(x, return_inverse=True, return_counts=True),
            torch.unique_consecutive(x, return_counts=True),
            torch.unique(rows, dim=0, return_inverse=True, return_counts=True),
            torch.bincount(x, minlength=2),
            rows.repeat_interleave(x[:6], dim=0),
        )

    assert_matches_eager(count, torch.randint(0, 3, (12,)), also=[(torch.zeros(12, dtype=torch.int64),)])


def test_an_item_can_be_a_size():
    def ramp(x, count):
        n = count.item()
        torch._check(n >= 0)
        torch._check(n <= x.shape[0])
        return torch.arange(n) + x[:n], torch.ones(n, 2)

    x = torch.rand(6)
    executable = assert_matches_eager(ramp, x, torch.tensor(4), also=[(x, torch.tensor(n)) for n in (0, 1, 6)])
    for count in (-1, 7, 1 << 62):
        with pytest.raises(confluir.InputError):
            executable(x, torch.tensor(count))


def test_a_size_beyond_memory_is_an_error():
    executable = confluir.compile(lambda count: torch.ones(count.item(), 8), (torch.tensor(3),))
    with pytest.raises(MemoryError):
        executable(torch.tensor(1 << 62))
    assert executable(torch.tensor(2)).shape == (2, 8)
