"""Programs that the user exported, in memory and as .pt2 files."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import confluir
from tests.helpers import assert_same


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 2).requires_grad_(False)
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("gain", torch.full((2,), 3.0), persistent=False)

    def forward(self, x, scale, *, extras):
        self.calls += 1
        extras["seen"] += x.sum()
        return {"y": self.linear(x) * self.gain * scale + self.calls, "rest": (None, x.shape[0], 1.5)}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, count=None):
        return self.function(x) if count is None else self.function(x, count)


@pytest.fixture(params=["in memory", "pt2"])
def export(request, tmp_path):
    def run(*args, **kwargs):
        exported = torch.export.export(*args, **kwargs)
        if request.param == "in memory":
            return exported
        torch.export.save(exported, tmp_path / "model.pt2")
        return tmp_path / "model.pt2"

    return run


@pytest.mark.parametrize("sizes", [(4, 4), (4, 1, 7)], ids=["static", "dynamic"])
def test_keywords_scalars_and_updates(export, sizes):
    model = Model()
    shapes = {"x": {0: Dim("n")}, "scale": None, "extras": {"seen": None}} if len(set(sizes)) > 1 else None
    source = export(model, (torch.randn(4, 3), 2), {"extras": {"seen": torch.zeros(1)}}, dynamic_shapes=shapes)
    executable = confluir.compile(source)
    ours, theirs = {"seen": torch.zeros(1)}, {"seen": torch.zeros(1)}
    for size in sizes:
        x = torch.randn(size, 3)
        assert_same(executable(x, scale=2, extras=ours), model(x, 2, extras=theirs))
    assert_same(ours, theirs)
    with pytest.raises(confluir.InputError, match="'scale' was fixed as 2"):
        executable(x, 3, extras=ours)


def test_guards_and_limits_hold(export):
    model = Function(lambda x: x * 2 if x.shape[0] % 3 == 0 else x)
    executable = confluir.compile(export(model, (torch.ones(6),), dynamic_shapes=[{0: Dim.DYNAMIC(max=20)}]))
    assert_same(executable(torch.ones(9)), torch.full((9,), 2.0))
    for size in (7, 21):
        with pytest.raises(confluir.InputError, match=f"'x'.*{size}"):
            executable(torch.ones(size))


def test_a_dynamic_integer(export):
    model = Function(lambda x, count: x * count)
    executable = confluir.compile(export(model, (torch.ones(2), 3), dynamic_shapes=[None, Dim.DYNAMIC]))
    assert executable(torch.ones(2), 5).tolist() == [5, 5]


def test_source_lines_survive(export):
    executable = confluir.compile(export(Function(torch.sin), (torch.ones(2),)))
    assert executable.report.kernels[0].location.startswith(__file__)


def test_a_strict_export():
    model, x = nn.Linear(3, 2).requires_grad_(False), torch.randn(4, 3)
    assert_same(confluir.compile(torch.export.export(model, (x,), strict=True))(x), model(x))


def test_the_sizes_of_an_exported_program_cannot_be_changed():
    exported = torch.export.export(nn.ReLU(), (torch.ones(2),))
    with pytest.raises(confluir.InputError, match="already captured"):
        confluir.capture(exported, dynamic_shapes=[{0: "n"}])


def test_a_damaged_file(tmp_path, capfd):
    (tmp_path / "model.pt2").write_bytes(b"PK\x03\x04 and no more")
    with pytest.raises(confluir.CompileError, match=r"model\.pt2 is not a program saved by torch\.export\.save"):
        confluir.capture(tmp_path / "model.pt2")
    assert capfd.readouterr() == ("", "")
