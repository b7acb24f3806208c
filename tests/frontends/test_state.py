"""Weights, buffers and updates in place."""

import copy
import functools
import types

import pytest
import torch
from torch import nn

import confluir
from tests.helpers import assert_matches_eager, assert_same


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))
        self.register_buffer("calls", torch.tensor(0), persistent=False)

    def forward(self, x):
        self.total.add_(x.sum(0))
        self.calls = self.calls + 1
        return self.total / self.calls


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda x: model(x)], ids=["module", "closure"])
def test_an_executable_keeps_its_own_buffers(wrap):
    model, reference = Accumulator(), Accumulator()
    executable = confluir.compile(wrap(model), (torch.randn(2, 3),), dynamic_shapes=[{0: "n"}])
    for rows in (2, 1, 5):
        x = torch.randn(rows, 3)
        assert_same(executable(x), reference(x))
    assert (model.total.tolist(), model.calls.item()) == ([0, 0, 0], 0)


def test_each_executable_of_a_program_starts_from_the_captured_state():
    x = torch.ones(2, 3)
    program = confluir.capture(Accumulator(), (x,))
    confluir.compile(program)(x * 5)
    assert confluir.compile(program)(x).tolist() == [2, 2, 2]


def test_inputs_are_updated_in_place():
    def source(x, y):
        x[1:].mul_(2)
        y += x
        return x, y.sum()

    assert_matches_eager(source, torch.randn(3), torch.randn(3))


def test_weights_are_a_snapshot():
    model, bias, x = nn.Linear(4, 40), torch.randn(40), torch.randn(2, 4)

    def source(x):
        return model(x) + bias

    expected = source(x).detach()
    program, executable = confluir.capture(source, (x,)), confluir.compile(source, (x,))
    for tensor in (model.weight, model.bias, bias):
        tensor.detach().zero_()
    assert_same(executable(x), expected)
    assert_same(confluir.compile(program)(x), expected)


class Untidy(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.seen, self.calls = nn.Linear(3, 3), [], 0

    def forward(self, x):
        self.calls += 1
        self.seen.append(x)
        self.last = self.linear(x)
        return self.last


def test_compile_leaves_the_model_untouched():
    model = Untidy()
    seen, weight, before = model.seen, model.linear.weight, copy.deepcopy(model.state_dict())
    generator = torch.get_rng_state()
    confluir.compile(model, (torch.ones(2, 3),), dynamic_shapes=[{0: "n"}])
    assert (model.calls, model.seen, model.training, hasattr(model, "last")) == (0, [], True, False)
    assert model.seen is seen and model.linear.weight is weight and weight.requires_grad
    assert_same(model.state_dict(), before)
    assert torch.equal(torch.get_rng_state(), generator)


class Undeclared(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        self.total, self.in_place = torch.zeros(3), in_place

    def forward(self, x):
        self.total = self.total.add_(x) if self.in_place else self.total + x
        return self.total * 2


@pytest.mark.parametrize(("in_place", "culprit"), [(False, "'total'"), (True, r"test_state.py:\d+")])
def test_state_that_is_no_buffer_is_refused(in_place, culprit):
    model = Undeclared(in_place)
    with pytest.raises(confluir.UnsupportedError, match=f"{culprit}.*register_buffer"):
        confluir.capture(model, (torch.ones(3),))
    assert model.total.tolist() == [0, 0, 0]


def test_an_update_of_a_tensor_in_a_closure_is_refused():
    total = torch.zeros(3)
    with pytest.raises(confluir.UnsupportedError, match="register_buffer"):
        confluir.capture(lambda x: total.add_(1) + x, (torch.ones(3),))
    assert total.tolist() == [0, 0, 0]


def test_an_updated_buffer_that_another_views_is_refused():
    model = Accumulator()
    model.register_buffer("head", model.total[:1])
    with pytest.raises(confluir.Error, match=r"shares its memory|alias"):
        confluir.capture(lambda x: model(x) + model.head, (torch.ones(2, 3),))


class Ring(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(2, 3000, 8))

    def forward(self, x, places):
        self.rows[:, places] = x
        return self.rows.sum(1)


def test_a_scatter_into_large_state_copies_nothing():
    model, x = Ring(), torch.randn(2, 2, 8)
    executable = confluir.compile(model, (x, torch.tensor([0, 1])))
    assert executable.report.arena_bytes < model.rows.nbytes // 10
    for places in map(torch.tensor, ([5, 2999], [-1, 7])):
        assert_same(executable(x, places), model(x, places))
    with pytest.raises(confluir.InputError, match="places"):
        executable(x, torch.tensor([3000, 3000]))
    assert_same(executable(x, places), model(x, places))


@pytest.mark.parametrize(
    "look_up",
    [
        lambda table, i: table[i],
        lambda table, i: torch.embedding(table, i),
        lambda table, i: table.T.index_select(1, i).T,
    ],
    ids=["index", "embedding", "index_select"],
)
def test_a_call_that_fails_makes_no_later_update(look_up):
    def source(cache, table, i, at, row):
        found = look_up(table, i)
        cache[at] = row
        return found * 2 + cache[:1]

    cache, table, at, row = torch.zeros(4000, 8), torch.randn(5, 8), torch.tensor([3]), torch.ones(8)
    executable = assert_matches_eager(source, cache, table, torch.tensor([4]), at, row)
    assert executable.report.arena_bytes < cache.nbytes // 10
    with pytest.raises(confluir.InputError, match="'i'"):
        executable(cache, table, torch.tensor([5]), at, row)
    assert not cache.any()


def test_an_update_is_made_in_place_only_once_the_old_values_have_been_read():
    def source(x, y, z):
        old = y.flip(0) @ y
        x.mul_(2).add_(1)
        y.copy_(y.t() + 1)
        before = z + 0
        z.add_(x)
        return old, before * z

    x, y, z = (torch.randn(40, 40) for _ in range(3))
    executable = assert_matches_eager(source, x, y, z, also=[(x.t(), y, z.t())])
    assert executable._binary.entries["main"].results[0].stage is None


def test_writes_at_a_position_that_a_tensor_holds():
    class Ring(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.zeros(3, 4))
            self.register_buffer("count", torch.tensor(0))

        def forward(self, x, at):
            self.rows[self.count % 3] = x
            self.count += 1
            y, z = self.rows * 2, self.rows * 3
            y[..., at] += x[None, :3].squeeze(0)
            y[at:] = 7
            z[:, at : at + 1] = x[:3].view(1, 3, 1)
            return y, z, z.narrow(1, at, 1)

    calls = [(torch.randn(4), torch.tensor(at)) for at in (1, 3, -2, 0)]
    executable = assert_matches_eager(Ring(), *calls[0], also=calls[1:])
    with pytest.raises(confluir.InputError):
        executable(torch.randn(4), torch.tensor(4))


def test_caches_outside_modules_keep_no_fake_tensors():
    tables, seen, holder = {"other": 1}, ["earlier"], types.SimpleNamespace(ones=None)
    positions = functools.lru_cache(lambda length: torch.arange(length))

    def source(x):
        if "twos" not in tables:
            tables["twos"] = torch.full([3], 2)
        if holder.ones is None:
            holder.ones = torch.ones(3)
        seen.append(x)
        return x + tables["twos"] + holder.ones + positions(3)

    executable = confluir.compile(source, (torch.zeros(3),))
    assert (tables, seen, holder.ones) == ({"other": 1}, ["earlier"], None)
    for call in (source, executable):
        assert call(torch.zeros(3)).tolist() == [3, 4, 5]
