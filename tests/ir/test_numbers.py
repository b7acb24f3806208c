"""Integers that outgrow 64 bits: a tensor's and TorchScript's wrap, and Python's fail the call."""

import pytest
import torch
from torch.export import Dim

import confluir
from confluir import pi
from tests.helpers import assert_matches_eager, assert_same
from tests.pi.twins import plain

LENGTH = ({0: Dim("n", min=2)},)
LONGER = [(torch.ones(300),), (torch.ones(70001),)]
LARGE = 6364136223846793005


def of_length(source, frontend):
    """`source` compiled for any length, as a function of the length."""
    convert = (lambda x: x.numpy()) if frontend == "pi" else (lambda x: x)
    options = {"frontend": "pi"} if frontend == "pi" else {}
    executable = confluir.compile(source, (convert(torch.ones(4)),), dynamic_shapes=LENGTH, **options)
    return lambda length: plain(executable(convert(torch.ones(length))))


@pytest.mark.parametrize("frontend", ["torch", "pi"])
def test_a_size_in_a_tensor_wraps(frontend):
    def results(library, x):
        size, small = library.full((), x.shape[0], dtype=library.int64), x.to(library.uint8)
        return [size * LARGE % 1000, size * LARGE > 0, size.to(library.int8), size**4 % 1001, small + x.shape[0]]

    compiled = of_length(lambda x: results(pi if frontend == "pi" else torch, x), frontend)
    for length in (4, 300, 70001):
        assert_same(compiled(length), results(torch, torch.ones(length)))


def hashes(x):
    n, state = x.size(0), 0
    for _ in range(20):
        state = state * 31 + n
    product = n * 6364136223846793005
    numbers = [state % 1000, product % 1000, product // 1099511627776, int(product > 0), n * n * n * n % 1001]
    return [x.long() + number for number in numbers] + [x + int(x.sum()) * 6364136223846793005 % 1000]


def test_torchscript_wraps():
    assert_matches_eager(torch.jit.script(hashes), torch.ones(4), dynamic_shapes=LENGTH, also=LONGER)


def test_the_sizes_of_a_trace_are_tensors_and_wrap():
    traced = torch.jit.trace(lambda x: x + x.size(0) * LARGE % 1000, torch.ones(4))
    assert_matches_eager(traced, torch.ones(4), dynamic_shapes=LENGTH, also=LONGER)


@pytest.mark.parametrize("frontend", ["torch", "pi"])
@pytest.mark.parametrize("number", [lambda x: x.shape[0], lambda x: x.sum().long().item()], ids=["size", "data"])
def test_a_python_integer_does_not_wrap(frontend, number):
    def source(x):
        return x + number(x) ** 4 % 1001

    compiled = of_length(source, frontend)
    assert_same(compiled(300), source(torch.ones(300)))
    with pytest.raises(confluir.InputError, match="to fit 64 bits"):
        compiled(70001)


def test_a_fill_value_must_fit_its_dtype():
    compiled = of_length(lambda x: torch.full((2,), x.shape[0], dtype=torch.int8), "torch")
    assert_same(compiled(127), torch.full((2,), 127, dtype=torch.int8))
    with pytest.raises(confluir.InputError, match="to fit int8"):
        compiled(128)
