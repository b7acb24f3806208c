"""A large, plain program skips torch's pass that makes it functional, and has to come out the same."""

import re

import pytest
import torch
from torch import nn

import confluir
from confluir.frontends.torch import callables
from confluir.frontends.torch.decompositions import single_ops
from tests.helpers import assert_matches_eager

X = torch.randn(2, 3, 4, 4)


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.dropout = nn.BatchNorm2d(3), nn.Dropout()
        self.head = nn.Sequential(nn.Dropout(inplace=True), nn.ZeroPad2d(1), nn.Conv2d(3, 3, 2, padding="same"))

    def forward(self, x):
        y = self.dropout(self.norm(x)).relu_()
        y += x
        # The same call, on layouts that make it a view and a copy.
        views = y.reshape(2, -1), y.transpose(2, 3).reshape(2, -1), y.flatten(1).to(torch.float32)
        y = self.head(y)
        return torch.stack(views), torch.stack(views, 1).contiguous().to(torch.float64), x.to(torch.float32), y, y


def updates_through_a_view(x):
    y = x + 1
    y.reshape(-1).mul_(2)
    return y


def updates_its_argument(x):
    return x.reshape(-1).add_(1) * 2


@pytest.fixture
def skipped(monkeypatch):
    """For each trace, whether it did without torch's pass."""
    answers, decompose = [], single_ops.decompose_singly
    monkeypatch.setattr(single_ops, "_LEAST_CALLS", 0)
    monkeypatch.setattr(
        callables, "decompose_singly", lambda *a, **k: answers.append(decompose(*a, **k)) or answers[-1]
    )
    return answers


@pytest.mark.filterwarnings("ignore:Using padding")
@pytest.mark.parametrize("shapes", [None, [{2: "height", 3: "width"}]])
def test_both_ways_give_the_same_ops(shapes, skipped, monkeypatch):
    def ops_and_types():
        module = confluir.capture(Blocks().eval(), (X,), dynamic_shapes=shapes)._captured.unit.module
        return set(re.findall(r"(torch\.aten\.\S+) .* -> (.*)", str(module)))  # torch makes views again after an update

    others = [(torch.randn(2, 3, *sizes),) for sizes in ([(5, 7), (2, 3)] if shapes else [])]
    assert_matches_eager(Blocks().eval(), X, dynamic_shapes=shapes, also=others)
    short = ops_and_types()
    monkeypatch.setattr(single_ops, "_LEAST_CALLS", 1000)
    assert len(short) > 6 and ops_and_types() == short
    assert (skipped[0], skipped[-1]) == (True, False)


@pytest.mark.parametrize("function", [updates_through_a_view, updates_its_argument])
def test_an_update_that_shows_elsewhere_is_left_to_torch(function, skipped):
    assert_matches_eager(function, X.clone())
    assert skipped and not any(skipped)


def test_active_dropout_is_still_refused(skipped):
    model = Blocks().eval()
    model.dropout.train()
    with pytest.raises(confluir.UnsupportedError, match="eval"):
        confluir.compile(model, (X,))
