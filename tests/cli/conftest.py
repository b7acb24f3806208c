import sys
from pathlib import Path

import pytest

from confluir.cli import main

ADD = """
func.func @main(%a: !torch.vtensor<[?,3],f32>, %b: !torch.vtensor<[3],f32>) -> !torch.vtensor<[?,3],f32> {
  %one = torch.constant.int 1
  %sum = torch.aten.add.Tensor %a, %b, %one
      : !torch.vtensor<[?,3],f32>, !torch.vtensor<[3],f32>, !torch.int -> !torch.vtensor<[?,3],f32>
  return %sum : !torch.vtensor<[?,3],f32>
}
"""

FACTORY_PREAMBLE = """
import numpy, torch, confluir

class Affine(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([1.0, 2.0, 3.0]))

    def forward(self, x, shift=0):
        return x * self.weight + shift

x = torch.ones(2, 3)
"""


@pytest.fixture(autouse=True)
def project_folder(tmp_path, monkeypatch):
    """The current folder, holding add.mlir. What a command imports from it is forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("add.mlir").write_text(ADD)
    yield
    sys.modules.pop("models", None)


@pytest.fixture
def factory():
    """Writes models.py with a factory that returns the expression, and gives the SOURCE that names it."""

    def write(expression):
        Path("models.py").write_text(f"{FACTORY_PREAMBLE}\ndef make():\n    return {expression}\n")
        return "models:make"

    return write


@pytest.fixture
def cli(capsys):
    """Runs a command line that has to end with this status."""

    def run(line, status=0):
        try:
            ended = main(line.split())
        except SystemExit as stop:
            ended = stop.code
        outcome = capsys.readouterr()
        assert ended == status, outcome.err
        return outcome

    return run


@pytest.fixture
def error_of(cli):
    """The message of a command line that has to fail cleanly."""

    def run(line):
        outcome = cli(line, status=1)
        assert outcome.out == ""
        assert outcome.err.startswith("confluir: error: ")
        assert "Traceback" not in outcome.err
        return outcome.err

    return run
