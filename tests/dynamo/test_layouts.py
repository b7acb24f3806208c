"""Strides, storage offsets and aliasing, under torch.compile and lazy tracing."""

import numpy as np
import pytest
import torch

import confluir
import confluir.lazy
from tests.dynamo.comparison import compiled


def counting(*shape):
    return torch.arange(float(np.prod(shape))).reshape(shape)


def lazily(function):
    def call(*inputs):
        with confluir.lazy.tracing(fallback=False):
            return function(*inputs)

    return call


WAYS = {"static": compiled, "dynamic": lambda function: compiled(function, dynamic=True), "lazy": lazily}


def observed(function, inputs):
    tensors = [*inputs, *function(*inputs)]
    sharing = [[a.untyped_storage() is b.untyped_storage() for a in tensors] for b in tensors]
    return [(x.tolist(), x.stride(), x.storage_offset()) for x in tensors], sharing


def with_gaps(x):
    spread = x.new_empty_strided(x.shape, (2 * x.shape[1] + 1, 2)).copy_(x).mul_(2)
    filled = torch.empty_strided((3, 4), (1, 7)).fill_(2)
    scattered = torch.select_scatter(x[:, ::2], x[0, ::2] * 2, 0, 1)
    return spread, spread.t()[1:], spread.as_strided((2,), (2,), 2) + 1, filled, scattered


def by_address(x):
    return x.as_strided((3,), (1,), 1) + 0, x[1:].as_strided((2,), (2,)) + 0


@pytest.mark.parametrize("way", WAYS)
def test_gaps_in_a_result(way):
    ours = WAYS[way](with_gaps)
    for shape in [(3, 4), (5, 6)][: 1 + (way == "dynamic")]:
        assert observed(ours, [counting(*shape)]) == observed(with_gaps, [counting(*shape)])


@pytest.mark.parametrize("way", ["static", "lazy"])
def test_an_input_that_starts_elsewhere_in_its_storage(way):
    ours = WAYS[way](by_address)
    for part in (slice(0, 4), slice(3, 7)):
        assert observed(ours, [counting(9)[part]]) == observed(by_address, [counting(9)[part]])


def test_the_strides_of_dimensions_of_size_one():
    def function(x):
        return [(x + 1).clone(memory_format=torch.channels_last)]

    assert observed(compiled(function), [counting(2, 1, 3, 4)]) == observed(function, [counting(2, 1, 3, 4)])


def update_then_read(a, b):
    a.add_(1)
    return [b * 2]


def pair(kind):
    x = counting(9)
    twin = torch.from_numpy(x.numpy())
    others = {"apart": counting(4), "beside": x[4:8], "by one": x[1:5], "by two": x[2:6], "another storage": twin[:4]}
    return x[:4], others[kind]


@pytest.mark.parametrize("first", ["apart", "by one"])
@pytest.mark.filterwarnings("ignore:Confluir cannot compile")
def test_inputs_that_overlap_otherwise_than_when_traced(first):
    ours = compiled(update_then_read, options={"fallback": True})
    for kind in (first, "apart", "beside", "by one", "by two", "another storage"):
        assert observed(ours, pair(kind)) == observed(update_then_read, pair(kind)), kind


def test_only_an_overlap_is_refused_without_fallback():
    ours = compiled(update_then_read)
    for kind in ("apart", "beside"):
        assert observed(ours, pair(kind)) == observed(update_then_read, pair(kind))
    with pytest.raises(confluir.UnsupportedError, match=f"{__file__}.*shares memory"):
        ours(*pair("by one"))
