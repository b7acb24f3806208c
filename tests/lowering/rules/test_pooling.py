import math

import torch.nn.functional as F

from tests.helpers import assert_matches_eager
from tests.lowering.samples import sample


def test_adaptive_max_pool_with_ties_nan_and_dynamic_sizes():
    def function(x):
        return [*F.adaptive_max_pool2d(x, (3, 2), return_indices=True), F.adaptive_max_pool1d(x, 4)]

    other = sample(2, 11, 3).round()
    other[0, 1:3, 1] = math.nan
    assert_matches_eager(function, sample(2, 6, 7), dynamic_shapes={"x": {1: "height", 2: "width"}}, also=[(other,)])
