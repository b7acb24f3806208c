import math

import torch
import torch.nn.functional as F

from tests.helpers import assert_matches_eager
from tests.lowering.samples import sample


def rearrange(x):
    return [
        x.permute(2, 0, 1).reshape(-1, 2),
        x[:, 1:-1, ::2].unsqueeze(0).expand(2, -1, -1, -1),
        torch.cat([x, x.flip(1)], 1)[-1],
        x.roll((1, -2), (0, 1)),
        x.repeat(2, 1, 2),
        x.repeat_interleave(2, 1),
        x.unfold(1, 2, 1),
        x.diagonal(1, 1, 2),
        F.pad(x, (2, -1, 1, 0), value=3),
        *x.split([1, 3], 2),
    ]


def test_views_with_dynamic_sizes():
    shapes = {"x": {0: "batch", 1: "length"}}
    assert_matches_eager(rearrange, sample(2, 7, 4), dynamic_shapes=shapes, also=[(sample(3, 6, 4),)])


def test_views_of_booleans():
    assert_matches_eager(rearrange, sample(2, 3, 4, dtype=torch.bool))


def test_empty_and_rank_zero_tensors():
    def function(empty, scalar):
        return [
            empty.t().reshape(0, 1, 3),
            torch.cat([empty, scalar.expand(2, 3)]),
            scalar.view(1, 1).squeeze(),
            scalar.t(),
        ]

    assert_matches_eager(function, sample(0, 3), sample())


def test_padding_and_shuffling_with_dynamic_sizes():
    def function(x):
        padded = [F.pad(x, (2, 1, 1, 2), mode) for mode in ("reflect", "replicate", "circular")]
        return [*padded, F.pixel_shuffle(x, 2), F.unfold(x, 2, padding=1)]

    shapes = {"x": {2: "height", 3: "width"}}
    assert_matches_eager(function, sample(1, 4, 5, 6), dynamic_shapes=shapes, also=[(sample(1, 4, 8, 4),)])


def test_writes_through_views():
    def function(x, y):
        x[1] = y
        x[:, ::2] *= 2
        x.diagonal().zero_()
        x.t()[0].add_(1)
        return x.sum(0)

    assert_matches_eager(function, sample(3, 4), sample(4))


def test_as_strided_addresses_the_memory_under_a_view():
    def function(x):
        transposed = x.t() * 2  # keeps the strides of its operand
        views = [x, x.t(), x[1:, 1:], x.split(2)[1], transposed]
        return [view.as_strided((2, 3), (1, 2)) for view in views] + [x[2].as_strided((3,), (2,), 1)]

    assert_matches_eager(function, sample(4, 5))


def test_scaled_sizes_stay_sizes():
    def function(x):
        n = x.shape[0]
        return [x[: math.floor(n * 0.3) + 2], x.new_ones(math.ceil(n / 4) + 2)]

    others = [(sample(length),) for length in (10, 13, 20, 33)]
    assert_matches_eager(function, sample(12), dynamic_shapes={"x": {0: "n"}}, also=others)


def test_functions_that_torch_would_trace_with_static_sizes():
    def function(x):
        grid = F.affine_grid(x[:, :2, :3], (x.shape[0], 1, 2, x.shape[2]), align_corners=False)
        return [
            grid,
            torch.linspace(-1, 2, x.shape[2]),
            x.take_along_dim(x.argsort(2)[:1], 2),
            F.max_pool1d(x, 3, 2, 1),
        ]

    assert_matches_eager(
        function, sample(2, 3, 6), dynamic_shapes={"x": {0: "batch", 2: "n"}}, also=[(sample(3, 3, 9),)]
    )


def test_overlapping_windows_from_dynamic_strides():
    def function(x):
        return x.as_strided((x.shape[0], x.shape[1] - 2, 3), (x.stride(0), 1, 1))

    assert_matches_eager(function, sample(2, 6), dynamic_shapes={"x": {1: "n"}}, also=[(sample(2, 9),)])


def test_a_view_as_a_type_of_another_size():
    def function(x, raw):
        narrower = x.view(torch.int8), x.view(torch.int16), x.double().view(torch.int32), x.half().view(torch.uint8)
        return (
            *narrower,
            (raw > 0).view(torch.uint8),
            (raw > 0).view(torch.int32),
            raw.view(torch.int64),
            raw.view(torch.int16),
            x.view(torch.uint8).view(torch.float32),
        )

    raw = torch.randint(-128, 128, (2, 16), dtype=torch.int8)
    assert_matches_eager(
        function, torch.randn(3, 5), raw, dynamic_shapes={"x": {1: "n"}}, also=[(torch.randn(3, 37), raw)]
    )
