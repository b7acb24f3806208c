"""Random numbers cannot equal PyTorch's, so their distributions are compared."""
# ruff: noqa: E501

import numpy as np
import pytest
import torch

from confluir import pi
from tests.pi.twins import Case

_BLANK = "torch.empty(200, 50, 2)"
_INITIALIZERS = """uniform_(-1, 3) normal_(1, 2) trunc_normal_(0, 1, -1, 2) trunc_normal_(0, 1, 2, 3) constant_(3) ones_()
    zeros_() dirac_(2) xavier_uniform_(2) xavier_normal_() kaiming_uniform_(1) kaiming_normal_(0,"fan_out","relu")
    orthogonal_(2)"""
DRAWS = [f"nn.init.{call.strip().replace('(', f'({_BLANK}, ')})" for call in _INITIALIZERS.split(")")[:-1]] + [
    *("torch.rand(20000)", "torch.randn((100, 200), dtype=torch.double)", "torch.randint(3, 9, (20000,))"),
    *(
        "torch.randint(4, size=[20000])",
        "torch.randperm(500)",
        "torch.normal(2, 3, (20000,))",
        "nn.init.eye_(torch.empty(3, 4))",
    ),
    *(f"torch.{name}({_BLANK})" for name in ("rand_like", "randn_like")),
    *(f"{_BLANK}.{call}" for call in ("bernoulli_(0.2)", "exponential_(2)", "random_(5)", "fill_(0.7).bernoulli()")),
    *(f"torch.multinomial(torch.tensor([1.0, 0, 3]).expand(9000, 3), {rest})" for rest in ("1", "3, True")),
    *(f"nn.{name}(0.3)(torch.ones(9000, 2, 1, 2))" for name in ("Dropout", "Dropout2d", "Dropout3d", "AlphaDropout")),
    *("nn.RReLU()(-torch.ones(20000))", "F.gumbel_softmax(torch.arange(3.0).expand(20000, 3), hard=True)[:, 2]"),
    *(f"nn.{layer}.weight" for layer in ("Linear(200, 100)", "Conv2d(40, 60, 3)", "Embedding(200, 100)")),
    *(
        "nn.ConvTranspose1d(40, 200, 3).weight",
        "nn.LSTM(50, 80).weight_hh_l0",
        "nn.MultiheadAttention(80, 2).in_proj_weight",
    ),
]


@pytest.mark.parametrize("code", DRAWS)
def test_distributions(code):
    pi.manual_seed(0)
    ours, theirs = (Case(code).run(library, None, {}).detach().numpy() for library in (pi, torch))
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    summaries = [[x.mean(), x.std(), np.abs(x - x.mean()).mean()] for x in (ours, theirs)]
    np.testing.assert_allclose(*summaries, rtol=0, atol=0.05 * theirs.std())


def test_seeds_repeat():
    first = pi.randn(3, generator=pi.Generator().manual_seed(5))
    pi.manual_seed(5)
    assert pi.randn(3).tolist() == first.tolist() != pi.randn(3).tolist()
