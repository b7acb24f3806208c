"""Dropout that is off returns its argument, so an update of either shows in both."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import confluir
from tests.helpers import assert_matches_eager, assert_same

X = torch.randn(3, 4)


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Dropout(), nn.ReLU(inplace=True))
        self.eval()

    def forward(self, x):
        y, z = x + 1, x - 1
        kept = F.dropout(z, 0.0)
        z.mul_(2)
        return self.layers(y) + y, kept


class Branching(nn.Module):
    def forward(self, x):
        def updating(x):
            y = x + 1
            return F.dropout(y, training=False).relu_() + y

        return torch.cond(x.sum() > 0, updating, lambda x: F.dropout(x, training=False), (x,))


WAYS = {
    "traced": lambda model: confluir.compile(model, (X,)),
    "exported": lambda model: confluir.compile(torch.export.export(model, (X,))),
    "dynamo": lambda model: torch.compile(model, backend="confluir"),
}


@pytest.mark.parametrize("way", WAYS)
def test_an_update_shows_on_both_sides(way):
    assert_same(WAYS[way](Skipping())(X), Skipping()(X))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_in_a_script():
    script = torch.jit.script(Skipping())
    assert_same(confluir.compile(script, (X,))(X), script(X))


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_in_the_branches_of_a_cond(way):
    compiled, x = WAYS[way](Branching()), torch.arange(-4.0, 8).view(3, 4)
    assert_same([compiled(x), compiled(-x)], [(x + 1).relu() * 2, -x])


def test_an_update_reaches_the_argument():
    assert_matches_eager(lambda x: torch.dropout(x, 0.5, train=False).add_(1) * 2, X)


def test_native_dropout_is_a_copy():
    assert_matches_eager(lambda x: torch.native_dropout(x, 0.5, False)[0].add_(1) * x, X)


def test_an_exported_program_is_left_as_it_was():
    exported = torch.export.export(Skipping(), (X,))
    before = str(exported.graph)
    confluir.capture(exported)
    assert str(exported.graph) == before
