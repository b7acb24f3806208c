import gc
import io
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from confluir.dynamo.weights import Watch
from confluir.runtime.executable import Executable
from tests.dynamo.comparison import compiled
from tests.dynamo.writes import ROUTES, large_layer
from tests.helpers import assert_same

X = torch.linspace(-1, 1, 200).reshape(2, 100)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def repacked(monkeypatch):
    """A weak reference to each executable that is made for other weights."""
    made, with_weights = [], Executable.with_weights

    def spy(self, weights):
        made.append(weakref.ref(executable := with_weights(self, weights)))
        return executable

    monkeypatch.setattr(Executable, "with_weights", spy)
    return made


def test_every_kind_of_change_is_noticed(built, repacked):
    model = nn.Linear(100, 100)
    ours = compiled(model)
    changes = [
        lambda: model.weight.mul_(2),
        lambda: model.load_state_dict(nn.Linear(100, 100).state_dict()),
        lambda: model.weight.data[3, 7].add_(5),
        lambda: model.weight.detach().numpy().__setitem__((50, 1), 9),
        lambda: setattr(model.weight, "data", torch.randn(100, 100)),
        lambda: setattr(model, "bias", nn.Parameter(torch.randn(100))),
        lambda: setattr(model.weight, "data", torch.from_numpy(np.ones((100, 100), "f"))),
        lambda: model.weight.data[10:17].zero_(),
    ]
    ours(X)
    for change in changes:
        change()
        for _ in range(2):
            assert_same(ours(X), model(X))
    assert (len(built), len(repacked)) == (1, len(changes))


@pytest.mark.parametrize("route", ROUTES)
def test_a_write_to_one_element_by_any_route(route, tmp_path, built):
    model = large_layer()
    elements, ours = route(model.weight, tmp_path), compiled(model)
    ours(X)
    for position in (0, 12_345, 25_001, 36_000, 40_099):
        elements[position] = 5
        for _ in range(2):
            assert_same(ours(X), model(X))
    assert len(built) == 1 and built[0].report.prepared_bytes >= model.weight.nbytes


def test_changes_that_a_plain_sum_would_miss():
    weight = torch.randn(64, 1024)
    changes = [lambda: weight[3, :2].neg_(), lambda: weight.copy_(weight.flip(0)), lambda: weight.copy_(weight.flip(1))]
    for change in changes:
        watch = Watch([weight], threads=2)
        assert watch.changed([weight]) == set()
        change()
        assert watch.changed([weight]) == {0}


def test_the_model_is_left_as_it_was():
    model = large_layer()
    compiled(model)(X)
    model.bias.data.resize_(2000)
    torch.save(model, io.BytesIO())
    assert all(x.untyped_storage().resizable() and not torch._C._is_cow_tensor(x) for x in model.parameters())


def test_a_matrix_for_one_row_is_read_in_place(built):
    model = large_layer()
    assert_same(compiled(model)(X[:1]), model(X[:1]))
    assert built[0].report.prepared_bytes < model.weight.nbytes


@pytest.mark.parametrize("options", [{"fused": True}, {"foreach": True}])
def test_eager_training_between_calls(options):
    model = nn.Sequential(nn.Linear(100, 400), nn.BatchNorm1d(400))
    ours, optimizer = compiled(model), torch.optim.AdamW(model.parameters(), **options)
    for _ in range(2):
        model.eval()
        assert_same(ours(X), model(X))
        with torch.enable_grad():
            model.train()(X).sin().sum().backward()
        optimizer.step()


def test_two_graphs_both_notice(built):
    model = nn.Linear(100, 100)
    functions = [compiled(lambda x: model(x) + 1), compiled(lambda x: model(x) - 1)]
    for _ in range(2):
        assert_same([function(X) for function in functions], [model(X) + 1, model(X) - 1])
        model.weight.data[5, 5] = 7


def test_modules_of_one_class_share_code_but_not_weights(built, repacked):
    models = [nn.Linear(100, 8) for _ in range(3)]
    ours = compiled(lambda model, x: model(x))
    for _ in range(2):
        assert_same([ours(model, X) for model in models], [model(X) for model in models])
    assert (len(built), len(repacked)) == (1, 2)
    del models[1]
    gc.collect()
    assert repacked[0]() is None


def test_a_weight_that_always_changes_becomes_an_input(built, repacked):
    model = nn.Linear(100, 8)
    ours = compiled(model)
    for _ in range(10):
        model.bias.add_(1)
        assert_same(ours(X), model(X))
    assert (len(built), len(repacked)) == (2, 3)


def test_packing_can_be_turned_off(built):
    model = nn.Linear(100, 8)
    assert_same(compiled(model, options={"pack_weights": False})(X), model(X))
    assert built[0].report.prepared_bytes == 0
