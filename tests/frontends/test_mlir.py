"""MLIR files from elsewhere, good and bad."""

import numpy as np
import pytest
import torch
from torch import nn
from torch_mlir import fx

import confluir
from tests.helpers import assert_same
from tests.runtime.files.sources import FOLDER, General

LINALG = """
func.func private @doubled(%x: tensor<?x2xf32>) -> tensor<?x2xf32> {
  %sum = arith.addf %x, %x : tensor<?x2xf32>
  return %sum : tensor<?x2xf32>
}
func.func public @project(%x: tensor<?x3xf32>) -> (tensor<?x2xf32>, tensor<?x3xf32>) {
  %weight = arith.constant dense<[[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]> : tensor<3x2xf32>
  %zero = arith.constant 0.0 : f32
  %first = arith.constant 0 : index
  %rows = tensor.dim %x, %first : tensor<?x3xf32>
  %empty = tensor.empty(%rows) : tensor<?x2xf32>
  %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<?x2xf32>) -> tensor<?x2xf32>
  %product = linalg.matmul ins(%x, %weight : tensor<?x3xf32>, tensor<3x2xf32>)
                           outs(%start : tensor<?x2xf32>) -> tensor<?x2xf32>
  %result = func.call @doubled(%product) : (tensor<?x2xf32>) -> tensor<?x2xf32>
  return %result, %x : tensor<?x2xf32>, tensor<?x3xf32>
}
"""

ELIDED = """
func.func @main() -> tensor<2xf32> {
  %weight = arith.constant dense_resource<__elided__> : tensor<2xf32>
  return %weight : tensor<2xf32>
}
"""


def test_linalg_written_as_text(tmp_path):
    (tmp_path / "model.mlir").write_text(LINALG)
    x = np.arange(15, dtype=np.float32).reshape(5, 3)
    product, same = confluir.compile(tmp_path / "model.mlir")(x)
    np.testing.assert_array_equal(product, 2 * x @ np.arange(1, 7).reshape(3, 2))
    np.testing.assert_array_equal(same, x)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("output_type", "dynamic"), [("raw", True), ("torch", False), ("linalg-on-tensors", True)])
def test_what_upstreams_importer_writes(output_type, dynamic, tmp_path):
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(36, 5), nn.LayerNorm(5)
    model, x = nn.Sequential(*layers).eval().requires_grad_(False), torch.randn(3, 2, 5, 5)
    shapes = [{0: torch.export.Dim("batch")}] if dynamic else None
    symbolic = dynamic and output_type == "raw"
    module = fx.export_and_import(
        model, x, output_type=output_type, dynamic_shapes=shapes, import_symbolic_shape_expressions=symbolic
    )
    assert "dense_resource" in str(module)
    (tmp_path / "model.mlir").write_text(str(module))
    x = torch.randn(6, 2, 5, 5) if dynamic else x
    assert_same(confluir.compile(tmp_path / "model.mlir")(x), model(x))


@pytest.mark.parametrize(
    ("contents", "error", "message"),
    [
        ("", confluir.CompileError, "expected one public function"),
        ("This is prose.", confluir.CompileError, r"not valid MLIR.*model.mlir:1"),
        (LINALG[:400], confluir.CompileError, "not valid MLIR"),
        (LINALG.replace("return %result, %x", "return %x, %x"), confluir.CompileError, "not valid MLIR"),
        ("ML\xefR\x0d\x00\xff\xff", confluir.CompileError, "not valid MLIR"),
        ("module {" * 200_000, confluir.CompileError, "not valid MLIR"),
        (ELIDED, confluir.CompileError, "left out of the file"),
        ("func.func @main(%x: memref<2xf32>) { return }", confluir.UnsupportedError, "argument 0 has type memref"),
        ("func.func @main(%x: tensor<*xf32>) { return }", confluir.UnsupportedError, "argument 0 has type tensor"),
        ("func.func @main(%x: tensor<2xi4>) { return }", confluir.UnsupportedError, "dtype i4"),
    ],
    ids=["empty", "prose", "cut", "ill-typed", "bytecode", "bottomless", "elided", "memref", "unranked", "i4"],
)
def test_bad_files(contents, error, message, tmp_path):
    (tmp_path / "model.mlir").write_text(contents, encoding="latin-1")
    with pytest.raises(error, match=message) as caught:
        confluir.compile(tmp_path / "model.mlir")
    assert "model.mlir" in str(caught.value)


def test_bytecode_cut_short_anywhere(tmp_path):
    path = tmp_path / "model.mlirbc"
    confluir.capture(nn.Linear(2, 2), (torch.ones(2),)).save(path)
    whole = path.read_bytes()
    for length in range(5, len(whole), len(whole) // 12):
        path.write_bytes(whole[:length])
        with pytest.raises(confluir.CompileError, match="not valid MLIR"):
            confluir.capture(path)


@pytest.mark.parametrize(
    ("old", "new", "error", "message"),
    [
        ("<[7]", "<[8]", confluir.CompileError, "does not match the function"),
        ("contents", "renamed", confluir.CompileError, "attribute is damaged"),
        (r"version\22: 2", r"version\22: 99", confluir.UnsupportedError, "a newer Confluir"),
    ],
)
def test_edited_files(old, new, error, message, tmp_path):
    path = tmp_path / "model.mlir"
    confluir.capture(torch.sin, (torch.ones(7),)).save(path)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(error, match=message):
        confluir.capture(path)


def test_a_file_of_version_1():
    """It stands for the files that users have: never write it again."""
    executable, model = confluir.compile(FOLDER / "general-1.mlir"), General()
    for sizes in [(4, 7, 3), (2, 5, 11)]:
        ours, theirs = General.arguments(*sizes), General.arguments(*sizes)
        assert_same(executable(*ours), model(*theirs))
        assert_same(ours, theirs)
    with pytest.raises(confluir.InputError, match=r"'totals'.*n2"):
        executable(*General.arguments(4, 8, 3))


def test_missing_and_unknown_files(tmp_path):
    with pytest.raises(confluir.InputError, match=r"there is no file .*missing\.mlir"):
        confluir.compile(tmp_path / "missing.mlir")
    (tmp_path / "model.txt").touch()
    with pytest.raises(confluir.UnsupportedError, match=r"expected a \.pt2, \.pt, \.onnx, \.mlir or \.mlirbc file"):
        confluir.compile(tmp_path / "model.txt")
