import pytest
import torch
import torch.nn.functional as F

from tests.helpers import assert_matches_eager
from tests.lowering.samples import sample


def test_advanced_indexing():
    def function(x, i, j):
        return [x[i], x[:, i, j], x[i, :, j], x[..., j], x.take(i), F.one_hot(j.abs(), 4)]

    assert_matches_eager(function, sample(3, 4, 5), torch.tensor([[0], [-1]]), torch.tensor([1, -2, 3]))


def test_indexed_writes():
    def function(x, i, values):
        written = x.clone()
        written[:, i[:2]] = values[:2]
        summed = x.index_put((i,), values[:, None], accumulate=True)
        return [written, summed, x.index_fill(1, i, 7), x.index_add(0, i, x[:3]), x.put(i[:2], values[:2])]

    assert_matches_eager(function, sample(4, 5), torch.tensor([3, 0, 3]), sample(3))


def test_masked_writes():
    def function(x, mask, rows):
        number, row, listed = x.clone(), x.clone(), x.clone()
        number[x > 0] = 2
        row[mask] = rows[0]
        listed[mask] = rows
        return [number, row, listed, x.masked_scatter(mask[:, None], rows)]

    assert_matches_eager(function, sample(4, 3), torch.tensor([False, True, False, True]), sample(2, 3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8], ids=str)
def test_scatter_reductions(dtype):
    def function(x, index, source):
        kinds = [("sum", True), ("prod", False), ("amax", False), ("amin", True), ("mean", False), ("mean", True)]
        return [x.scatter_reduce(1, index, source, kind, include_self=own) for kind, own in kinds]

    assert_matches_eager(
        function, sample(2, 4, dtype=dtype), torch.tensor([[0, 0, 3], [2, 1, 2]]), sample(2, 3, dtype=dtype)
    )
