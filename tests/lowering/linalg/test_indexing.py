import pytest
import torch
import torch.nn.functional as F

import confluir
from tests.helpers import assert_matches_eager
from tests.lowering.samples import sample


def test_lookups():
    def function(x, index):
        return [
            F.embedding(index, x),
            x.index_select(1, index[0]),
            x.gather(0, index),
            x[0, 0].gather(0, index[0, 0] * 0),
        ]

    assert_matches_eager(function, sample(5, 4), torch.tensor([[3, 0, 1], [2, 2, 0]]))


@pytest.mark.parametrize("position", [5, -6])
def test_an_index_out_of_range_fails_the_call(position):
    x = sample(5, 2)
    executable = assert_matches_eager(lambda x, index: x[index], x, torch.tensor([-5]))
    with pytest.raises(confluir.InputError, match="index"):
        executable(x, torch.tensor([position]))
