"""Files as users name and save them, and outputs that would replace an input."""

import codecs
import errno
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import confluir

X = np.ones((2, 3), np.float32)


@pytest.fixture
def onnx_model():
    """m.onnx, with its weight in m.data, and an input for it."""
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 17]> g (float[2, 3] x) => (float[2, 3] y) { y = Mul(x, w) }'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([1, 2, 3]), "w"))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    np.save("x.npy", X)


def contents():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.mark.parametrize(
    "line",
    [
        "compile m.onnx -o m.onnx",
        "compile m.onnx -o symbolic",
        "compile symbolic.onnx -o hard",
        "compile m.onnx -o m.data",
        "import m.onnx -o m.data",
        "import add.mlir -o ./add.mlir",
        "explain m.onnx -i x=x.npy -o x.npy",
        "run m.onnx -i x.npy -o x.npy",
        "opt add.mlir -o add.mlir",
        "compile models:make -o models.py",
        "compile models:make -o x.npy",
    ],
)
def test_a_command_spares_what_it_reads(error_of, factory, onnx_model, line):
    factory("Affine(), (torch.from_numpy(numpy.load('x.npy')),)")
    os.link("m.onnx", "hard")
    for name in ("symbolic", "symbolic.onnx"):
        os.symlink("m.onnx", name)
    before = contents()
    assert "would destroy the input" in error_of(line)
    assert contents() == before


def test_conform_spares_what_it_reads(cli):
    Path("known.toml").write_text("")
    assert "would destroy the input" in cli("conform --expect known.toml --json known.toml", status=2).err
    assert "two reports" in cli("conform --html out --json ./out", status=2).err


def test_saving_spares_the_source(onnx_model, tmp_path, monkeypatch):
    program, before = confluir.capture("m.onnx"), contents()
    with monkeypatch.context() as patch:
        patch.chdir(tmp_path.parent)
        for made in (program, confluir.compile(program)):
            for name in ("m.onnx", "m.data"):
                with pytest.raises(confluir.InputError, match=f"would destroy the input .*{name}"):
                    made.save(tmp_path / name)
    assert contents() == before


@pytest.mark.parametrize(
    "line", ["run m.onnx -i x.npy -o old.npy", "run m.onnx -i x.npy -o old.npz", "opt add.mlir -o old.mlir"]
)
def test_a_failed_write_leaves_the_old_output(error_of, onnx_model, monkeypatch, line):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    Path(line.split()[-1]).write_text("old")
    before = contents()
    monkeypatch.setattr(os, "fsync", fail)
    assert "No space left" in error_of(line)
    assert contents() == before


def test_suffixes_in_capitals(cli, factory, onnx_model):
    factory("Affine(), (x,)")
    torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(2, 3),)), "m.pt2")
    np.savez("x.npz", X)
    for name in ("m.onnx", "m.pt2", "x.npz", "models.py"):
        os.rename(name, name.upper())
    cli("import M.ONNX -o M.MLIRBC")
    assert Path("M.MLIRBC").read_bytes().startswith(b"ML\xefR")
    cli("compile M.MLIRBC -o M.CFL")
    for source, scale in {"M.CFL": [1, 2, 3], "MODELS.PY:make": [1, 2, 3], "M.PT2": 1}.items():
        cli(f"run {source} -i X.NPZ -o Y.NPY")
        np.testing.assert_array_equal(np.load("Y.NPY"), X * scale)


def test_text_as_windows_saves_it(cli, factory):
    factory("Affine(), (x,)")
    Path("known.toml").write_text('[[failure]]\ncases = ["a"]\nreason = "b"\n')
    Path("report.json").write_bytes((Path(__file__).parents[1] / "conformance/report_v1.json").read_bytes())
    lines = ["run add.mlir --report", "opt add.mlir --canonicalize", "import models.py:make"]
    expected = [cli(line).out for line in lines] + [cli("conform --open report.json --expect known.toml", 1).out]
    for path, text in contents().items():
        path.write_bytes(codecs.BOM_UTF8 + text.replace(b"\n", b"\r\n"))
    actual = [cli(line).out for line in lines] + [cli("conform --open report.json --expect known.toml", 1).out]
    assert actual == expected
