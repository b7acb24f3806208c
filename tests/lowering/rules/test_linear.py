import math

import torch
import torch.nn.functional as F

from tests.helpers import assert_matches_eager
from tests.lowering.samples import sample


def test_products_with_a_bias():
    def function(a, b, bias):
        return [
            F.linear(a, b[0].t(), bias),
            torch.addmm(bias, a[0], b[0], beta=0.5, alpha=2),
            torch.baddbmm(bias * math.nan, a, b, beta=0),
            torch.addbmm(bias, a, b),
            F.bilinear(a[0], (a @ b)[1], b, bias[:2]),
        ]

    assert_matches_eager(function, sample(2, 3, 4), sample(2, 4, 5), sample(5))


def test_einsum_and_triangles_with_dynamic_sizes():
    def function(x):
        scores = torch.einsum("bqd,bkd->bqk", x, x)
        return [scores.tril(-1), scores.triu(1), torch.einsum("bii->b", scores)]

    shapes = {"x": {0: "batch", 1: "length"}}
    assert_matches_eager(function, sample(2, 3, 4), dynamic_shapes=shapes, also=[(sample(3, 9, 4),)])
