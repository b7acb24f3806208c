import copy
import inspect
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import confluir
from confluir import pi
from confluir.pi import nn


def build(library):
    class Model(library.nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = library.nn.Parameter(library.ones(2))
            self.mask = library.nn.Buffer(library.ones(2), persistent=False)
            self.register_buffer("steps", library.zeros(1, dtype=library.long))
            self.register_parameter("unused", None)
            self.body = library.nn.Sequential(library.nn.Linear(2, 2), library.nn.BatchNorm1d(2), library.nn.Tanh())
            self.body.insert(1, library.nn.Dropout(0.0))
            self.extras = library.nn.ModuleList([self.body[0], library.nn.Linear(2, 2), library.nn.PReLU()])
            self.extras[1].weight = self.body[0].weight
            del self.extras[2]

        def forward(self, x):
            return self.body(x * self.scale) * self.mask

    return Model()


@pytest.mark.parametrize("walk", ["named_parameters", "named_buffers", "named_modules", "named_children", "state_dict"])
def test_names_and_their_order_are_pytorchs(walk):
    assert list(dict(getattr(build(pi), walk)())) == list(dict(getattr(build(torch), walk)()))


def test_hooks_modes_conversions_and_copies():
    results = []
    weights = {name: tensor.numpy() for name, tensor in build(torch).state_dict().items()}
    for library in (torch, pi):
        model = build(library)
        model.load_state_dict({name: library.tensor(array) for name, array in weights.items()})
        model.register_forward_pre_hook(lambda module, args: args[0] + 1)
        model.get_submodule("body.0").register_forward_hook(lambda module, args, result: result * 2)
        model.register_forward_hook(lambda *_: 0).remove()
        duplicate = copy.deepcopy(model).double().eval()
        model.apply(lambda module: hasattr(module, "weight") and module.weight.data.zero_())
        assert duplicate.extras[1].weight is duplicate.get_parameter("body.0.weight")
        assert (duplicate.steps.dtype, duplicate.body.training, model.training) == (library.int64, False, True)
        results.append(duplicate(library.eye(2, dtype=library.float64)).detach().numpy())
    np.testing.assert_allclose(*results, rtol=1e-10)


def test_a_module_pickles_and_prints():
    model = nn.Sequential(nn.Linear(2, 3), nn.LeakyReLU(0.5))
    restored = pickle.loads(pickle.dumps(model))
    assert restored(pi.ones(2)).tolist() == model(pi.ones(2)).tolist()
    assert isinstance(restored[0].weight, nn.Parameter)
    assert "(0): Linear(in_features=2, out_features=3, bias=True)\n  (1): LeakyReLU(negative_slope=0.5" in repr(model)


def _defaults(function):
    parameters = inspect.signature(function).parameters.values()
    return [(p.name, getattr(p.default, "__name__", p.default)) for p in parameters if p.name != "self"]


@pytest.mark.parametrize("name", [name for name in dir(nn) if name[0].isupper()])
def test_a_layers_arguments_are_pytorchs(name):
    ours, theirs = getattr(nn, name), getattr(torch.nn, name)
    wanted = [pair for pair in _defaults(theirs.__init__) if pair[0] not in ("min_value", "max_value")]
    if "args" not in dict(wanted):
        assert _defaults(ours) == wanted
    if name not in ("Parameter", "Buffer") and theirs.forward is not torch.nn.Module.forward:
        assert [default for _, default in _defaults(ours.forward)] == [
            default for _, default in _defaults(theirs.forward)
        ]


def test_a_functions_arguments_are_pytorchs():
    for name, ours in vars(nn.functional).items():
        theirs = getattr(torch.nn.functional, name, None)
        if inspect.isfunction(theirs) and "args" not in dict(_defaults(theirs)):
            wanted = [pair for pair in _defaults(theirs) if pair[0] != "out"]
            assert _defaults(ours)[: len(wanted)] == wanted, name


def test_loading_arrays_and_files(tmp_path):
    model, weight = nn.Linear(2, 1), np.array([[1.5, -2]])
    save_file({"weight": weight.astype(ml_dtypes.bfloat16), "other": weight}, tmp_path / "model.safetensors")
    assert model.load_state_dict(tmp_path / "model.safetensors", strict=False) == (["bias"], ["other"])
    assert (model.weight.tolist(), model.weight.dtype) == ([[1.5, -2]], pi.float32)

    model.load_state_dict({"weight": weight, "bias": np.zeros(1)}, assign=True)
    weight[:] = 0
    assert (model.weight.tolist(), model.weight.dtype) == ([[1.5, -2]], pi.float64)


def test_every_problem_is_reported_and_nothing_is_loaded(tmp_path):
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))
    before = model[0].bias.tolist()
    with pytest.raises(RuntimeError) as error:
        model.load_state_dict(
            {"0.bias": np.ones(3), "0.weight": np.ones((2, 3)), "1.bias": "text", "2.bias": np.ones(1)}
        )
    assert str(error.value).splitlines()[1:] == [
        "  missing keys: '1.weight'",
        "  unexpected keys: '2.bias'",
        "  size mismatch for '0.weight': expected shape [3, 2], got [2, 3]",
        "  '1.bias': expected an array of real numbers, got str",
    ]
    assert model[0].bias.tolist() == before
    (tmp_path / "damaged").write_bytes(b"\x10" + bytes(40))
    for path, message in [(tmp_path / "absent", "no file"), (tmp_path / "damaged", "cannot read"), (3, "a mapping")]:
        with pytest.raises(confluir.InputError, match=message):
            model.load_state_dict(path)


def test_a_pool_knows_its_stride_and_a_function_is_known_by_its_tensors():
    pool = nn.MaxPool2d(2)
    assert (pool.stride, nn.AvgPool2d(3).stride, nn.AvgPool2d(3, 1).stride) == (2, 3, 1)
    x = pi.arange(4.0).view(1, 2, 2)
    assert confluir.compile(lambda x: pool(x) * pool.stride, (x,))(x).item() == 6
