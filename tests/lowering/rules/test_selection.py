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


def test_a_long_row_is_counted_in_pieces():
    def counts(x):
        return torch.bincount(x, minlength=3), torch.histc(x.float(), 7, 0, 7)

    executable = assert_matches_eager(
        counts, torch.randint(9, (100_003,)), also=[(torch.randint(top, (100_003,)),) for top in (1, 900, 10**6)]
    )
    for place in (5, -1):
        with pytest.raises(confluir.InputError, match="out of range"):
            executable(torch.ones(100_003, dtype=torch.int64).index_fill(0, torch.tensor(place), -1))


def test_unique_needs_memory_in_proportion_to_its_input():
    x = torch.randint(50, (70_001,))
    assert assert_matches_eager(lambda x: x.unique(), x).report.arena_bytes < 8 * x.nbytes


def test_an_empty_bincount_ignores_its_weights():
    assert_matches_eager(lambda x, weights: x.bincount(weights, minlength=3), torch.arange(0), torch.ones(0))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8, torch.uint8])
def test_integers_of_a_narrow_range_are_counted_and_others_sorted(dtype):
    def distinct(x):
        values, inverse, counts = torch.unique(x, return_inverse=True, return_counts=True)
        return values * counts, inverse, torch.unique(x), torch.unique(x, return_counts=True)

    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    ranges = [(low, low + 50), (high - 50, high), (low, high), (7, 8)]
    example, *others = [(torch.randint(*bounds, (3, 1667), dtype=dtype),) for bounds in ranges]
    others.append((torch.tensor([[low], [high], [high]], dtype=dtype).repeat(1, 1667),))
    assert_matches_eager(distinct, *example, also=others)


@pytest.mark.slow
def test_counts_of_a_dynamic_number_of_integers():
    def counts(x):
        return torch.unique(x, return_inverse=True, return_counts=True), torch.bincount(x)

    others = [(torch.randint(top, (count,)),) for top, count in [(5, 0), (5, 1), (1, 1), (10**6, 70), (40, 200_001)]]
    assert_matches_eager(counts, torch.randint(99, (70_000,)), dynamic_shapes=[{0: "n"}], also=others)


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
