"""Winograd's filtering, sliding windows, and padding and concatenation without a copy."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import confluir
from confluir.codegen.isa import TARGETS
from tests.codegen.machine_code import innermost_loops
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


def test_winograd_on_an_image_that_is_broadcast_to_every_channel():
    convolution = nn.Conv2d(64, 64, 3)
    assert winograd_sides(assert_matches_eager(lambda x: convolution(x.expand(1, 64, 30, 30)), torch.randn(30, 30)))


def test_winograd_with_dynamic_sizes_keeps_nan_and_infinity_in_their_places():
    model, x = block(64, 64), torch.randn(2, 3, 9, 14)
    model[0].weight.data[1:, 0] = 0
    spoilt = x.clone()
    spoilt[0, 1, 4, 4], spoilt[1, 0, 8, 13] = torch.nan, 3e38
    model[0].weight.data[0, 0] = 9  # one channel alone overflows
    others = [(spoilt,), (torch.randn(1, 3, 2, 2),), (torch.randn(3, 3, 33, 20),)]
    executable = assert_matches_eager(model, x, dynamic_shapes=[{0: "n", 2: "h", 3: "w"}], also=others)
    assert winograd_sides(executable) and executable(spoilt).isinf().any()


@pytest.mark.parametrize("weights", ["dense", "diagonal", "channels of unlike sizes"])
def test_winograd_keeps_the_errors_of_a_large_input_to_the_windows_that_hold_it(weights):
    conv, scales = nn.Conv2d(64, 64, 3, padding=1, bias=False).requires_grad_(False), torch.ones(64, 1, 1)
    if weights == "diagonal":
        conv.weight *= torch.eye(64)[..., None, None] * 8
    if weights == "channels of unlike sizes":
        scales[1::2] = 1e7
        conv.weight /= scales
    x = torch.randn(2, 64, 27, 30)
    x[0, 6, 5, 5], x[0, :, 13, 0], x[0, 8, 26, 29], x[0, 2, 18, 9] = 1e6, 1e30, -1e5, 2000
    x[1, 4, 2:15, 3:14], x[1, :, 20:, :21] = -9999, 0
    x *= scales
    executable = confluir.compile(conv, (x,))
    assert winograd_sides(executable)
    exact, sizes = (F.conv2d(f(x.double()), f(conv.weight.double()), padding=1) for f in (torch.clone, torch.abs))
    # A direct sum errs by a share of the sizes of its own terms.
    assert ((executable(x) - exact).abs() <= 2e-5 * sizes.mean(1, keepdim=True) + 2e-5 * sizes).all()


def test_a_tensor_is_computed_inside_its_padding():
    conv, depthwise = nn.Conv2d(5, 24, 1), nn.Conv2d(24, 24, 3, groups=24)

    def source(x):
        wide = depthwise(F.pad(conv(x).relu(), (2, 0, 0, 1), value=0.5))
        return F.max_pool2d(wide, 3, 2, 1), F.pad(F.pad(x.sum(1).exp(), (1, 1)), (0, 2), value=3)

    executable = assert_matches_eager(
        source, torch.randn(2, 5, 9, 7), dynamic_shapes=[{0: "n"}], also=[(torch.randn(5, 5, 9, 7),)]
    )
    assert kernel_kinds(executable)[:7] == ["matmul", "border", "border", "reduction", "border", "border", "reduction"]


def test_products_are_computed_inside_their_concatenation():
    first, second, last = nn.Conv2d(3, 5, 1), nn.Conv2d(3, 19, 3, padding=1), nn.Conv2d(24, 4, 3, padding=1)

    def function(x):
        skipped = first(x).relu()
        return last(torch.cat([skipped, second(x).tanh()], 1)), F.avg_pool2d(skipped, 2)

    kinds = kernel_kinds(assert_matches_eager(function, torch.randn(2, 3, 6, 7)))
    assert kinds.count("elementwise") == 2  # one pads the input, and the other lays a result out


def test_a_concatenation_of_products_and_other_tensors():
    first, second, last = nn.Linear(3, 5), nn.Linear(3, 9), nn.Linear(29, 4)

    def function(x):
        a, b = first(x).relu(), second(x)
        return last(torch.cat([x, a, x.exp(), a, b, x, x[:, :1]], 1)), torch.cat([b, a], 1).softmax(1), a

    others = [(torch.randn(rows, 3),) for rows in (0, 1, 20)]
    assert_matches_eager(function, torch.randn(4, 3), dynamic_shapes=[{0: "n"}], also=others)


def depthwise(channels, kernel, **options):
    conv = nn.Conv2d(channels, channels, kernel, groups=channels, **options)
    # The layers around it keep it channels last, which the program's own input and output are not.
    return nn.Sequential(nn.Conv2d(3, channels, 1), nn.ReLU(), conv, nn.SiLU(), nn.Conv2d(channels, 4, 1))


@pytest.mark.parametrize(
    ("channels", "kernel", "options", "shape"),
    [
        (21, 3, {"padding": 1}, (2, 3, 5, 19)),
        (40, (2, 7), {"stride": 2, "dilation": (1, 2)}, (1, 3, 6, 46)),
        (512, 5, {"padding": 2}, (1, 3, 3, 31)),  # whole cache lines, and tasks that divide a row
    ],
)
def test_neighbouring_windows_on_ragged_sizes(channels, kernel, options, shape):
    model, x = depthwise(channels, kernel, **options), torch.randn(shape)
    x[0, 0, 2, 8] = torch.nan
    for target in RUNNABLE_TARGETS:
        assert_same(compile_for(target, model, x)(x), model(x).detach())


def test_neighbouring_windows_with_dynamic_sizes_add_to_a_tensor_once():
    model = depthwise(200, 5, padding=2)[:-1]

    def source(x, total):
        total += model(x).permute(0, 2, 3, 1)

    first, *others = ((torch.randn(1, 3, 4, w), torch.randn(1, 4, w, 200)) for w in (11, 2, 8, 37))
    with torch.no_grad():
        assert_matches_eager(source, *first, dynamic_shapes=[{3: "w"}, {2: "w"}], also=others)


def test_neighbouring_windows_share_their_loads():
    executable = compile_for(TARGETS["x86-64-v3"], depthwise(32, 7), torch.randn(1, 3, 8, 22))
    loop = max(innermost_loops(executable), key=lambda loop: sum("vfmadd" in line for line in loop))
    assert sum("vfmadd" in line for line in loop) == 8 * 7
    assert sum("(" in line for line in loop) < 8 * 7
