"""A dynamic size, or one that depends on data, may turn out to be 0."""

import random

import pytest
import torch
from torch.export import Dim
from torch.nn import functional

import confluir
from confluir import pi
from tests.helpers import assert_matches_eager, assert_same
from tests.pi.twins import plain

ROWS = ({0: Dim("n", min=0)},)
SIZES = (0, 1, 2, 5)

# Each takes [n, 4] to [m, 4], so that they can be chained.
STEPS = [
    "x.softmax(0)",
    "x.log_softmax(0)",
    "x.roll(1, 0)",
    "x.roll(-2)",
    "x[:1]",
    "x[1:]",
    "x[-1:]",
    "x[:-1]",
    "x[1::2]",
    "x.diff(dim=0)",
    "torch.cat([x, x[:1]])",
    "x - x.logsumexp(1, keepdim=True)",
    "x.cumsum(0).flip(0)",
    "x.sort(0)[0]",
    "F.scaled_dot_product_attention(x[None], x[None], x[None])[0]",
]
SUMMARIES = [
    "x.logsumexp(0)",
    "x.median()",
    "x.histc(3)",
    "x.mean(0)",
    "x.cummax(0)",
    "x.unique()",
    "x.nonzero()",
    "torch.cdist(x, x + 1)",
    "F.batch_norm(x, torch.ones(4), torch.ones(4))",
    "F.scaled_dot_product_attention(torch.ones(1, 2, 4), x[None], x[None])",
]


def run(code, x, library=torch):
    return eval(code, {"torch": library, "F": library.nn.functional, "x": x})


def chosen(x):
    return x[x[:, 0] > 0]


def with_positive_rows(count):
    return (torch.arange(5.0)[:, None] - 4.5 + count) * (torch.rand(5, 4) + 0.1)


def test_a_dynamic_size():
    others = [(torch.randn(n, 4),) for n in SIZES]
    assert_matches_eager(
        lambda x: [run(code, x) for code in STEPS + SUMMARIES], torch.randn(3, 4), dynamic_shapes=ROWS, also=others
    )


@pytest.mark.slow
def test_a_size_that_depends_on_data():
    def source(x):
        rows = chosen(x)
        return [run(code, rows) for code in STEPS + SUMMARIES]

    assert_matches_eager(source, with_positive_rows(3), also=[(with_positive_rows(n),) for n in SIZES])


@pytest.mark.slow
def test_pi():
    def source(x, library=pi):
        return [run(code, x, library) for code in STEPS + SUMMARIES]

    executable = confluir.compile(source, (torch.randn(3, 4).numpy(),), dynamic_shapes=ROWS, frontend="pi")
    for x in (torch.randn(n, 4) for n in SIZES):
        assert_same(plain(executable(x.numpy())), plain(source(x, torch)))


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 8))])
def test_random_chains(seed):
    """The even seeds on a dynamic size, and the odd ones on the rows that a mask chooses."""
    steps = random.Random(seed).choices(STEPS, k=4)

    def source(x):
        x = chosen(x) if seed % 2 else x
        for code in steps:
            x = run(code, x)
        return x

    others = [(with_positive_rows(n) if seed % 2 else torch.randn(n, 4),) for n in SIZES]
    assert_matches_eager(source, torch.randn(9, 4), dynamic_shapes=ROWS, also=others)


def test_a_slice_that_is_broadcast_keeps_its_length_of_one():
    others = [(torch.randn(n, 4),) for n in (1, 5)]
    assert_matches_eager(lambda x: x - x[:1], torch.randn(3, 4), dynamic_shapes=ROWS, also=others)


def test_the_extreme_of_nothing_is_an_error():
    executable = assert_matches_eager(lambda x: chosen(x).amax(0), with_positive_rows(2))
    with pytest.raises(confluir.InputError):
        executable(with_positive_rows(0))


def test_softmax_over_a_dynamic_size_can_be_exported():
    program = confluir.capture(lambda x: functional.softmax(x, 0), (torch.randn(3, 4),), dynamic_shapes=ROWS)
    assert "confluir.peak" not in program.mlir("torch")
