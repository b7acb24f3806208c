"""`Program.mlir` and `Program.save`, and reading back what they write."""

import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
from torch import nn

import confluir
from tests.api.samples import SAMPLES
from tests.helpers import assert_same

OUTPUT_TYPES = ["raw", "torch", "linalg-on-tensors", "tosa", "stablehlo"]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@cache
def captured(name):
    source, args = SAMPLES[name]()
    return source, args, confluir.capture(source, args)


def torch_mlir_opt(path, *flags):
    command = [Path(sys.executable).with_name("torch-mlir-opt"), path, *flags]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def reloaded(program, path, output_type="torch"):
    program.save(path, output_type)
    return confluir.compile(path)


@pytest.mark.parametrize("output_type", OUTPUT_TYPES[1:])
@pytest.mark.parametrize("name", [name for name in SAMPLES if name != "mlp"])
def test_a_saved_file_computes_what_eager_does(name, output_type, tmp_path):
    source, args, program = captured(name)
    assert_same(reloaded(program, tmp_path / "model.mlirbc", output_type)(*args), source(*args))


@pytest.mark.parametrize("output_type", OUTPUT_TYPES)
def test_text_and_bytecode_are_the_same_valid_module(output_type, tmp_path):
    source, args, program = captured("mlp")
    assert_same(reloaded(program, tmp_path / "model.mlir", output_type)(*args), source(*args))
    program.save(tmp_path / "model.mlirbc", output_type)
    assert (tmp_path / "model.mlirbc").read_bytes().startswith(b"ML\xefR")
    assert torch_mlir_opt(tmp_path / "model.mlirbc") == torch_mlir_opt(tmp_path / "model.mlir")


@pytest.mark.parametrize("name", ["cnn", "transformer", "unsigned", "arithmetic"])
def test_upstream_lowers_the_torch_output_rightly(name, tmp_path):
    source, args, program = captured(name)
    program.save(tmp_path / "torch.mlir")
    passes = (
        "--torch-verify-backend-contract-no-decompositions",
        "--torch-backend-to-linalg-on-tensors-backend-pipeline",
    )
    (tmp_path / "linalg.mlir").write_text(torch_mlir_opt(tmp_path / "torch.mlir", *passes))
    assert_same(confluir.compile(tmp_path / "linalg.mlir")(*args), source(*args))


@pytest.mark.parametrize("output_type", OUTPUT_TYPES)
def test_dynamic_sizes_survive(output_type, tmp_path):
    source, args = SAMPLES["mlp"]()
    program = confluir.capture(source, args, dynamic_shapes=[{0: torch.export.Dim("batch", max=20)}])
    executable = reloaded(program, tmp_path / "model.mlir", output_type)
    for x in (torch.randn(1, 8), torch.randn(7, 8)):
        assert_same(executable(x), source(x))
    with pytest.raises(confluir.InputError, match="batch to be from 0 to 20"):
        executable(torch.randn(21, 8))


def test_dynamic_reshapes_and_ranges_survive_in_stablehlo(tmp_path):
    def source(x):
        return x.reshape(1, 5, -1, 3, 2).permute(3, 1, 2, 0, 4) + torch.arange(x.shape[1])[:, None, None]

    program = confluir.capture(source, (torch.randn(5, 4, 6),), dynamic_shapes=[{1: "n"}])
    x = torch.randn(5, 7, 6)
    assert_same(reloaded(program, tmp_path / "model.mlir", "stablehlo")(x), source(x))


@pytest.mark.parametrize(
    ("output_type", "op"),
    [("raw", "aten.linear"), ("torch", "aten.mm"), ("linalg-on-tensors", "linalg.matmul"), ("tosa", "tosa.matmul")],
)
def test_text_has_the_weights_as_named_arguments(output_type, op):
    text = captured("mlp")[2].mlir(output_type)
    assert op in text
    assert re.findall(r'confluir.name = "(.*?)"', text) == ["input", "0.weight", "0.bias", "2.weight", "2.bias"]


@pytest.mark.parametrize("name", ["transformer", "arithmetic"])
def test_tosa_is_free_of_f64(name):
    assert "f64" not in captured(name)[2].mlir("tosa")


def inexpressible(x):
    bits = x.view(torch.int32)
    return bits**bits


def test_what_tosa_cannot_express_is_listed_with_its_lines():
    first = inexpressible.__code__.co_firstlineno
    with pytest.raises(confluir.UnsupportedError) as caught:
        confluir.capture(inexpressible, (torch.randn(5),)).mlir("tosa")
    assert f"aten.view.dtype at {__file__}:{first + 1}" in str(caught.value)
    assert f"aten.pow.Tensor_Tensor at {__file__}:{first + 2}" in str(caught.value)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(2))

    def forward(self, x, *, log, scale=2, mode=None):
        self.total += x
        log["last"] = x * scale
        return {"total": self.total + 0, (1, 2): [None, "text", x.shape[0]]}


@pytest.mark.parametrize("output_type", ["torch", "stablehlo"])
def test_the_call_signature_and_the_state_survive(output_type, tmp_path):
    model, x = Stateful(), torch.randn(2)
    program = confluir.capture(model, (x,), {"log": {"last": x}, "scale": 2})
    executable = reloaded(program, tmp_path / "model.mlir", output_type)
    ours, theirs = {"last": x}, {"last": x}
    assert_same(executable(x, log=ours), model(x, log=theirs))
    assert_same(executable(x=x, log=ours, scale=2, mode=None), model(x, log=theirs))
    assert_same(ours, theirs)


ODD = 'a "b" \\ é\n} 名'


@pytest.mark.parametrize("suffix", [".mlir", ".mlirbc"])
def test_odd_names_stay_text(suffix, tmp_path):
    model = nn.ModuleDict({ODD: nn.ParameterDict({ODD: torch.randn(3)})})

    def source(**inputs):
        return {ODD: inputs[ODD][ODD] * model[ODD][ODD], "text": ODD}

    program = confluir.capture(source, kwargs={ODD: {ODD: torch.ones(2, 3)}}, dynamic_shapes={ODD: {ODD: {0: ODD}}})
    inputs = {ODD: {ODD: torch.randn(5, 3)}}
    assert_same(reloaded(program, tmp_path / f'é "x"{suffix}')(**inputs), source(**inputs))
    assert "\n" not in repr(program)


def test_a_file_can_be_lowered_further_but_not_raised(tmp_path):
    source, args, program = captured("mlp")
    program.save(tmp_path / "torch.mlir")
    confluir.capture(tmp_path / "torch.mlir").save(tmp_path / "tosa.mlir", "tosa")
    tosa = confluir.capture(tmp_path / "tosa.mlir")
    assert_same(reloaded(tosa, tmp_path / "linalg.mlir", "linalg-on-tensors")(*args), source(*args))
    with pytest.raises(confluir.UnsupportedError, match="read as tosa cannot be raised to torch"):
        tosa.mlir()


def test_wrong_requests_leave_no_file(tmp_path):
    program = captured("mlp")[2]
    with pytest.raises(confluir.InputError, match=r"expected one of raw, torch, .* got 'llvm'"):
        program.save(tmp_path / "model.mlir", "llvm")
    with pytest.raises(confluir.InputError, match="no such folder"):
        program.save(tmp_path / "missing" / "model.mlir")
    with pytest.raises(confluir.InputError, match="it is a folder"):
        program.save(tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_repr():
    assert repr(captured("mlp")[2]) == "<confluir.Program(input: float32[3, 8]), weights=4 (848 bytes)>"


def test_dumps_are_numbered_in_order(tmp_path, monkeypatch):
    monkeypatch.setenv("CONFLUIR_DUMP_DIR", str(tmp_path / "dumps"))
    confluir.compile(torch.sin, (torch.ones(3),))
    names = sorted(path.name for path in (tmp_path / "dumps").iterdir())
    assert names[:2] == ["000-import.mlir", "001-linalg-rules.mlir"]
    assert [int(name[:3]) for name in names] == list(range(len(names)))
