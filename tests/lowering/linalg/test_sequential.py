import math

import pytest
import torch

import confluir
from tests.helpers import assert_matches_eager
from tests.lowering.samples import sample


def test_scans_with_a_dynamic_length():
    def function(x, flags):
        return [x.cumsum(1), x.cumprod(0), x.logcumsumexp(1), x.half().cumsum(1), flags.cumsum(0)]

    flags = sample(9, dtype=torch.bool)
    assert_matches_eager(function, sample(3, 7), flags, dynamic_shapes={"x": {1: "n"}}, also=[(sample(3, 1), flags)])


def test_running_extremes_with_ties_and_nan():
    x = torch.tensor([[1, 3, 3, 2, math.nan, 5, math.nan], [-math.inf, -math.inf, 0, math.inf, math.inf, 0, -1]])
    assert_matches_eager(lambda x: [*x.cummax(1), *x.cummin(1), x.logcumsumexp(1)], x)


def test_scatter_out_of_range_fails_the_call():
    x, index = sample(4), torch.tensor([0, 3])
    executable = assert_matches_eager(lambda x, index: x.scatter(0, index, 1.0), x, index)
    with pytest.raises(confluir.InputError, match="index"):
        executable(x, index + 1)


@pytest.mark.parametrize("length", [1, 40])
def test_sequential_ops_on_bfloat16(length):
    def function(x, index):
        return [x.index_add(0, index, x), x.index_put((index,), -x), x.cumsum(0), x.sort().values]

    assert_matches_eager(function, sample(length, dtype=torch.bfloat16), torch.randperm(length))
