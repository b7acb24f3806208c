"""Indices, offsets, lengths and labels, in range and out: eager's result, or an error where eager raises."""

from functools import cache

import numpy as np
import pytest
import torch

import confluir
from confluir import pi
from tests.helpers import assert_matches_eager, assert_same
from tests.pi.twins import plain

X = torch.randn(4, 4, generator=torch.Generator().manual_seed(0))
VALID = [0, 1]
PAIRS = [*([0, last] for last in (-100, -5, -4, -2, -1, 1, 2, 3, 4, 5)), [1, 3], [3, 1], [-1, 5]]

# `i` is one of the pairs.
SHARED = [
    "F.one_hot(i, 4)",
    "F.one_hot(i)",
    "x[i]",
    "x[i][:1]",
    "(x[:, i] + 1)[:, 0]",
    "x[i, i][0]",
    "F.embedding(i, x).sum(1)[0]",
    "x.index_select(1, i).chunk(2, 1)[0]",
    "x.gather(1, i[None])[:, :1]",
    "x[0].take(i)[0]",
    "x.index_select(1, i)",
    "x.gather(1, i[None])",
    "x[0].take(i)",
    "torch.take_along_dim(x, i[None], 1)",
    "F.embedding(i, x)",
    "F.embedding_bag(i[None], x, mode='max')",
    # Eager reads beyond its buffers if these decrease.
    "F.embedding_bag(torch.arange(4), x, i.abs().sort()[0], mode='mean')",
    "x.index_add(0, i, x[:2], alpha=2)",
    "x.index_add(1, i.int(), x[:, :2])",
    "x.t().index_copy(0, i, x[:2] + 1)",
    "x.t().index_fill(0, i, 7.0)",
    "x.index_fill(-1, i[1], x[0, 0])",
    "x.index_reduce(0, i, x[:2], 'amax')",
    "x.index_put((i,), x[0], True)",
    "x[0].index_put((torch.arange(4) < i[1] + 2,), x[1, :3])",
    "x[0].masked_scatter(torch.arange(4) < i[1], x[1, :1])",
    "x.scatter(1, i[None], 2.0)",
    "F.nll_loss(x[:2], i, x[3].abs(), ignore_index=-1)",
    "F.cross_entropy(x[:2], i, label_smoothing=0.1)",
    "F.multi_margin_loss(x[:2], i)",
    "F.binary_cross_entropy(i / 4, x[0, :2].sigmoid())",
    "F.binary_cross_entropy(x[0, :2].sigmoid(), i / 4, x[1, :2], reduction='sum')",
    "F.max_unpool1d(x[None, :2, :2], torch.stack([i, torch.arange(2)])[None], 2)",
    "torch.bincount(i)",
    "x[:2].repeat_interleave(i + 1, 0, output_size=3)",
]
TORCH_ONLY = [
    "F.multilabel_margin_loss(x[0], torch.cat([i, i]))",
    "torch.segment_reduce(x, 'sum', offsets=i.clamp(0, 4))",
    "torch._assert_async(i[1] > 0) or x[0] + 1",
]
CASES = SHARED + TORCH_ONLY


def run(code, library, x, i):
    return eval(code, {"torch": library, "F": library.nn.functional, "x": x, "i": i})


@cache
def compiled(library):
    """One program for all cases, each of which has indices of its own."""
    cases = SHARED if library is pi else CASES

    def program(x, indices):
        return [run(code, library, x, i) for code, i in zip(cases, indices, strict=True)]

    examples = X, [torch.tensor(VALID) for _ in cases]
    if library is pi:
        return confluir.compile(program, (X.numpy(), [np.array(VALID) for _ in cases]), frontend="pi")
    return confluir.compile(program, examples)


def assert_like_eager(code, function, error):
    for pair in PAIRS:
        try:
            expected = run(code, torch, X, torch.tensor(pair))
        except (RuntimeError, IndexError):
            with pytest.raises(error):
                function(pair)
        else:
            assert_same(plain(function(pair)), expected)


def call_compiled(library, code, pair):
    convert = np.array if library is pi else torch.tensor
    indices = [convert(pair if other == code else VALID) for other in (SHARED if library is pi else CASES)]
    return compiled(library)(X.numpy() if library is pi else X, indices)[CASES.index(code)]


@pytest.mark.parametrize("code", CASES)
def test_torch(code):
    assert_like_eager(code, lambda pair: call_compiled(torch, code, pair), confluir.InputError)


@pytest.mark.parametrize("code", SHARED)
def test_pi(code):
    assert_like_eager(code, lambda pair: call_compiled(pi, code, pair), confluir.InputError)
    assert_like_eager(code, lambda pair: run(code, pi, pi.tensor(X.numpy()), pi.tensor(pair)), confluir.Error)


def test_pi_checks_a_variance():
    def loss(variance):
        return pi.nn.functional.gaussian_nll_loss(variance, variance, variance)

    executable = confluir.compile(loss, (np.ones(2, np.float32),), frontend="pi")
    for call in (executable, lambda array: loss(pi.tensor(array))):
        assert float(call(np.ones(2, np.float32))) == 0
        with pytest.raises(confluir.Error, match="negative entry"):
            call(np.array([1, -1], np.float32))


@pytest.mark.parametrize("offsets", [[0, 3, 2], [0, -1, 2]])
def test_the_offsets_of_bags_must_rise(offsets):
    def bags(offsets):
        return torch.nn.functional.embedding_bag(torch.arange(4), X, offsets, mode="sum")

    with pytest.raises(confluir.InputError, match="offsets must not be negative, decrease"):
        assert_matches_eager(bags, torch.tensor([0, 1, 1]))(torch.tensor(offsets))


@pytest.mark.parametrize("output_type", ["torch", "tosa", "stablehlo"])
def test_checks_do_not_stand_in_the_way_of_an_export(output_type):
    def source(x, i):
        return torch.nn.functional.one_hot(i, 4), torch.nn.functional.binary_cross_entropy(x, x)

    assert "assert" not in confluir.capture(source, (X, torch.tensor(VALID))).mlir(output_type)
