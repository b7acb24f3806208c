import pytest
import torch
import torch.nn.functional as F

from tests.helpers import assert_matches_eager
from tests.lowering.samples import sample


def test_modes_histograms_and_segments():
    def function(x, lengths):
        rounded = x.round()
        values, places = rounded.mode(0)
        segments = [torch.segment_reduce(x, kind, lengths=lengths) for kind in ("mean", "max")]
        return values, rounded.gather(0, places[None]), torch.histogram(x, 4, weight=x.abs(), density=True), segments

    assert_matches_eager(function, sample(9, 3), torch.tensor([4, 0, 5]))


@pytest.mark.slow
def test_fractional_pools_and_pair_distances():
    def function(x, shifts):
        planes = F.fractional_max_pool2d(x[..., 0], (2, 3), (4, 3), None, True, shifts[..., :2])
        return planes, F.fractional_max_pool3d(x, 2, (3, 4, 2), None, True, shifts), F.pdist(x[0, 0, 0], 1.5)

    assert_matches_eager(function, sample(2, 3, 9, 8, 5), torch.rand(2, 3, 3))
