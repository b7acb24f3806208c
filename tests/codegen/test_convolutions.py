"""Winograd's filtering, and padding without a copy."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers import RUNNABLE_TARGETS, assert_matches_eager, assert_same, compile_for, kernel_kinds


def winograd_sides(executable):
    return [kernel.shape[-3:] for kernel in executable.report.kernels if "Winograd" in kernel.shape]


def block(*channels, padding=1):
    first = nn.Conv2d(3, channels[0], 1)
    return nn.Sequential(first, nn.ReLU(), nn.Conv2d(*channels, 3, padding=padding), nn.LeakyReLU())


@pytest.mark.parametrize(
    ("channels", "shape", "padding", "side"),
    [((70, 83), (2, 3, 23, 18), 1, "4x4"), ((272, 200), (1, 3, 15, 13), 0, "2x2")],
)
def test_winograd_on_ragged_sizes(channels, shape, padding, side):
    model, x = block(*channels, padding=padding), torch.randn(shape)
    # With narrower vectors, the weights' traffic counts for less, and the larger squares win.
    for target in (target for target in RUNNABLE_TARGETS if side == "4x4" or target.vector_bits == 512):
        executable = compile_for(target, model, x)
        assert winograd_sides(executable) == [side]
        assert_same(executable(x), model(x).detach())


def test_winograd_with_dynamic_sizes_keeps_nan_and_infinity_in_their_places():
    model, x = block(64, 64), torch.randn(2, 3, 9, 14)
    model[0].weight.data[1:, 0] = 0
    spoilt = x.clone()
    spoilt[0, 1, 4, 4], spoilt[1, 0, 8, 13] = torch.nan, 3e38
    model[0].weight.data[0, 0] = 9  # one channel alone overflows
    others = [(spoilt,), (torch.randn(1, 3, 2, 2),), (torch.randn(3, 3, 33, 20),)]
    executable = assert_matches_eager(model, x, dynamic_shapes=[{0: "n", 2: "h", 3: "w"}], also=others)
    assert winograd_sides(executable) and executable(spoilt).isinf().any()


def test_a_tensor_is_computed_inside_its_padding():
    conv, depthwise = nn.Conv2d(5, 24, 1), nn.Conv2d(24, 24, 3, groups=24)

    def source(x):
        wide = depthwise(F.pad(conv(x).relu(), (2, 0, 0, 1), value=0.5))
        return F.max_pool2d(wide, 3, 2, 1), F.pad(F.pad(x.sum(1).exp(), (1, 1)), (0, 2), value=3)

    executable = assert_matches_eager(
        source, torch.randn(2, 5, 9, 7), dynamic_shapes=[{0: "n"}], also=[(torch.randn(5, 5, 9, 7),)]
    )
    assert kernel_kinds(executable)[:7] == ["matmul", "border", "border", "reduction", "border", "border", "reduction"]
