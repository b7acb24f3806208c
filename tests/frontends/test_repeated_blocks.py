"""A capture works out the shapes of a repeated op once. Each repetition must still be a tensor of its own."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import confluir
from confluir.frontends.torch.tracing.tracer import Tracer
from tests.helpers import assert_matches_eager

DYNAMIC = [{0: "rows", 1: "columns"}]


def assert_matches_at_two_sizes(source):
    assert_matches_eager(source, torch.randn(3, 5), dynamic_shapes=DYNAMIC, also=[(torch.randn(6, 4),)])


def test_an_update_reaches_the_views_of_its_tensor_and_no_other():
    def source(x):
        copies = [x + 1 for _ in range(3)]
        views = [copy.t() for copy in copies]
        views[1].mul_(2)
        copies[2][1].zero_()
        return copies, views

    assert_matches_at_two_sizes(source)


def stretched(x):
    return torch.nn.functional.interpolate(x[None], scale_factor=1.5)


@pytest.mark.parametrize("grow", [lambda x: torch.cat([x, x], 1), stretched])
def test_a_change_of_shape_in_place_leaves_the_repetitions_alone(grow):
    def source(x):
        first, second = grow(x), grow(x)
        first.transpose_(-1, -2)
        third = grow(x)
        return first, torch.arange(second.shape[-1]), third.new_ones(third.shape[-1]), third

    assert_matches_at_two_sizes(source)


def test_a_size_that_was_read_before_a_change_of_shape_keeps_its_value():
    def source(x):
        y = stretched(x)
        length = y.shape[-1]
        return y.transpose_(1, 2), torch.arange(length)

    assert_matches_at_two_sizes(source)


def test_each_size_that_depends_on_data_is_its_own():
    assert_matches_at_two_sizes(lambda x: [(x + shift)[x + shift > 0] * 2 for shift in (0.0, 0.5, 1.0)])


def test_equal_numbers_of_different_types_are_told_apart():
    assert_matches_at_two_sizes(lambda x: [(x > 0) * one for one in (1, 1.0, True, 1, 1.0, True)])


def test_more_blocks_ask_no_more_of_torch(monkeypatch):
    asked, usual = [], FakeTensorMode._dispatch_impl
    monkeypatch.setattr(FakeTensorMode, "_dispatch_impl", lambda *args: asked.append(1) or usual(*args))
    trace, counts = Tracer.trace, []

    def counted(*args):
        asked.clear()
        result = trace(*args)
        counts.append(len(asked))
        return result

    def stack(depth):
        return lambda x: [x := (x.t().reshape(-1).view(x.shape) @ x.t() @ x).softmax(-1) for _ in range(depth)]

    monkeypatch.setattr(Tracer, "trace", counted)
    for depth in (2, 6):
        confluir.capture(stack(depth), (torch.randn(3, 5),), dynamic_shapes=[{0: torch.export.Dim("rows", min=2)}])
    assert 0 < counts[-1] <= counts[0]


def test_sizes_of_one_name_are_one_symbol():
    def source(x, y):
        assert str(x.shape[0]) == str(y.shape[1])
        return x + y.t()

    shapes, other = [{0: "n"}, {1: "n"}], (torch.randn(7, 2), torch.randn(2, 7))
    executable = assert_matches_eager(source, torch.randn(3, 2), torch.randn(2, 3), dynamic_shapes=shapes, also=[other])
    with pytest.raises(confluir.InputError):
        executable(torch.randn(3, 2), torch.randn(2, 4))
