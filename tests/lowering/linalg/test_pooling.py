import math

import torch.nn.functional as F

from tests.helpers import assert_matches_eager
from tests.lowering.samples import sample


def test_average_windows_that_pass_the_padding():
    """Upstream gets 27 of the first 75 values wrong."""

    def function(x):
        return [
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=True),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
            F.avg_pool2d(x, (2, 3), divisor_override=5),
            F.avg_pool1d(x[0], 3, 2, 1),
            F.avg_pool3d(x, 2, ceil_mode=True),
        ]

    assert_matches_eager(function, sample(1, 3, 8, 8))


def test_a_window_far_larger_than_the_image_pads_nothing():
    def function(x):
        return F.avg_pool2d(x, 1280, ceil_mode=True), *F.max_pool2d(x, 900, 900, 3, ceil_mode=True, return_indices=True)

    x, other = sample(1, 8, 7, 5), sample(1, 8, 1300, 5)
    assert assert_matches_eager(function, x).report.arena_bytes < 1 << 16
    assert_matches_eager(function, x, dynamic_shapes=[{2: "height"}], also=[(other,)])


def test_max_pool_indices_with_ties_and_nan():
    x = sample(2, 7, 9).round()
    x[0, 2, 3:5] = math.nan
    x[1, :3] = -math.inf
    assert_matches_eager(lambda x: F.max_pool2d(x, 3, 2, 1, (1, 2), ceil_mode=True, return_indices=True), x)


def test_pools_with_dynamic_sizes():
    def function(x):
        return [F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 2), F.adaptive_avg_pool2d(x, (3, 1)), F.max_pool1d(x[0], 2)]

    shapes = {"x": {2: "height", 3: "width"}}
    others = [(sample(2, 3, 7, 12),), (sample(2, 3, 16, 5),)]
    assert_matches_eager(function, sample(2, 3, 9, 8), dynamic_shapes=shapes, also=others)
