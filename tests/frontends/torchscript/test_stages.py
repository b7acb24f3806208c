import pytest
import torch
from torch import nn

import confluir
from tests import scripting
from tests.helpers import assert_same


def ops(program, stage):
    """The names of the ops that compute or move tensors, in order."""
    words = [word.partition("(")[0] for word in program.mlir(stage).split()]
    kinds = ("torch.aten.", "torch.copy.", "torch.overwrite.", "torch.global_slot.get")
    return [word.removeprefix("torch.") for word in words if word.startswith(kinds)]


class Scales(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = torch.arange(4)

    def forward(self, x):
        return x * self.steps


def test_an_attribute_goes_from_a_slot_to_a_global_to_an_argument(tmp_path, monkeypatch):
    monkeypatch.setenv("CONFLUIR_DUMP_DIR", str(tmp_path))
    program = confluir.capture(Scales(), (torch.ones(4),), frontend="torchscript")
    raw, globalized, typed = map(program.mlir, ("raw", "globalized", "refined-types"))
    for part in ("torch.class_type @", 'torch.method "forward"', "torch.nn_module {", 'torch.slot "steps"'):
        assert part in raw and part not in globalized
    assert "torch.prim.GetAttr" in raw and "dense<[0, 1, 2, 3]> : tensor<4xsi64>" in raw
    assert "torch.global_slot.get @steps" in globalized
    assert '!torch.vtensor<[4],si64> {confluir.name = "steps"}' in typed and "!torch.tensor" not in typed
    steps = [path.stem.partition("-")[2] for path in sorted(tmp_path.iterdir())]
    assert steps == ["object-graph", "globalized", "reduced-op-variants", "value-semantics", "import"]


def test_ops_come_to_work_on_values():
    def function(x):
        y = x.tanh()
        y.add_(x)
        return y.unsqueeze(0).unsqueeze(0).relu()

    program = confluir.capture(scripting.script(function), (torch.ones(2),))
    views = ["aten.unsqueeze", "aten.unsqueeze", "aten.relu"]
    assert ops(program, "globalized") == ["aten.tanh", "aten.add_.Tensor", *views]
    reduced = ops(program, "reduced-op-variants")
    assert reduced[:3] == ["copy.to_vtensor", "aten.tanh", "copy.to_tensor"]
    assert "aten.add_.Tensor" not in reduced and reduced.index("aten.add.Tensor") < reduced.index(
        "overwrite.tensor.contents"
    )
    inside = ["copy.to_vtensor", "aten.tanh", "copy.to_vtensor", "aten.add.Tensor", "aten.to.dtype", *views]
    assert ops(program, "value-semantics") == [*inside, "copy.to_tensor"]


def test_an_update_of_an_argument_stays_an_overwrite():
    def function(x, y):
        before = x.clone()
        return before, x.add_(y), x

    x, y = torch.ones(2), torch.arange(2.0)
    program = confluir.capture(scripting.script(function), (x, y))
    assert "overwrite.tensor.contents" in ops(program, "value-semantics")
    assert_same((confluir.compile(program)(x, y), x), ((torch.ones(2), y + 1, y + 1), y + 1))


class Convolves(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 10, 3, bias=False)

    def forward(self, x):
        return torch.relu(self.conv(x))


def test_a_convolution_reaches_linalg_with_every_size_but_the_channels_dynamic(tmp_path):
    model, shapes = Convolves(), {"x": {0: "n", 2: "h", 3: "w"}}
    program = confluir.capture(scripting.script(model), (torch.ones(2, 2, 6, 7),), dynamic_shapes=shapes)
    assert ops(program, "globalized") == ["global_slot.get", "global_slot.get", "aten.conv2d", "aten.relu"]
    assert "-> !torch.vtensor<[?,10,?,?],f32>" in program.mlir("torch") and "test_stages.py" in program.mlir("torch")
    assert "-> tensor<?x10x?x?xf32>" in program.mlir("linalg-on-tensors")
    program.save(tmp_path / "conv.mlir", "raw")
    executable, x = confluir.compile(tmp_path / "conv.mlir"), torch.randn(3, 2, 9, 5)
    assert_same(executable(x), model(x).detach())
    with pytest.raises(confluir.InputError):
        executable(torch.randn(3, 4, 9, 5))
