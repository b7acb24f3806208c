"""Integer tensors wrap around, also where they are made of sizes and positions."""

import torch

from tests.helpers import assert_matches_eager, kernel_kinds

LARGE = 6364136223846793005


def consumers(hashed):
    return hashed % 1000, hashed // 7, hashed >= 0, hashed.clamp(min=5), hashed.abs() < 2**62, hashed.float()


def test_positions_and_sizes():
    def source(x):
        n, i = x.shape[0], torch.arange(x.shape[0])
        size = torch.full((2,), n)
        return [
            consumers(part) for part in (i * LARGE, i + (2**63 - 2), i * i * i * i * i, size * size * size * size * n)
        ]

    assert_matches_eager(source, torch.ones(4), dynamic_shapes=[{0: "n"}], also=[(torch.ones(9000),)])


def test_an_integer_argument():
    def source(x, seed):
        i = torch.arange(x.shape[0])
        return consumers(i + seed), consumers((i + seed) * 5), x[(i * 3 + seed) % x.shape[0]]

    x = torch.randn(6)
    assert_matches_eager(source, x, 7, dynamic_shapes=[{0: "n"}, "seed"], also=[(x, 2**63 - 3), (x, 2**61 + 11)])


def test_what_cannot_wrap_still_dissolves():
    def source(x):
        i = torch.arange(x.shape[0])
        return x[x.shape[0] - 1 - i].where(i * 2 > 4, 0)

    assert kernel_kinds(assert_matches_eager(source, torch.randn(9), dynamic_shapes=[{0: "n"}])) == ["elementwise"]
