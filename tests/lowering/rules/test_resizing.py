import pytest
import torch
import torch.nn.functional as F

import confluir
from tests.helpers import assert_matches_eager
from tests.lowering.samples import at_least_two, sample

MODES = [
    {"mode": "nearest"},
    {"mode": "nearest-exact"},
    {"mode": "bilinear"},
    {"mode": "bilinear", "align_corners": True},
    {"mode": "bilinear", "antialias": True},
    {"mode": "bicubic"},
    {"mode": "bicubic", "antialias": True},
]


@pytest.mark.parametrize("settings", MODES, ids=lambda settings: "-".join(map(str, settings.values())))
def test_dynamic_sizes(settings):
    def function(x):
        return [F.interpolate(x, (5, 8), **settings), F.interpolate(x, scale_factor=(2, 0.7), **settings)]

    others = [(sample(1, 2, 5, 20),), (sample(1, 2, 17, 8),)]
    assert_matches_eager(
        function,
        sample(1, 2, 7, 9),
        dynamic_shapes={"x": {2: at_least_two("height"), 3: at_least_two("width")}},
        also=others,
    )


def test_other_ranks_and_dtypes():
    def function(x, pixels):
        return [
            F.interpolate(x, scale_factor=1.5, mode="trilinear"),
            F.interpolate(x[0, 0], 1, mode="linear", align_corners=True),
            F.interpolate(x[0].half(), (7, 3), mode="bilinear"),
            F.interpolate(pixels, scale_factor=(3, 1.1)),
        ]

    assert_matches_eager(function, sample(1, 2, 3, 4, 5), sample(1, 3, 4, 5, dtype=torch.uint8))


def test_blending_integers_is_refused():
    with pytest.raises(confluir.UnsupportedError, match="convert them to float"):
        confluir.compile(lambda x: F.interpolate(x, 3, mode="bilinear"), (sample(1, 3, 4, 4, dtype=torch.uint8),))


def test_antialiasing_keeps_an_infinity():
    x = sample(1, 1, 4, 20)
    x[0, 0, 1, 7] = torch.inf
    assert_matches_eager(lambda x: F.interpolate(x, (4, 7), mode="bilinear", antialias=True), x)
