import re
import sys
import tomllib
from importlib import import_module
from pathlib import Path

import pytest
import torch

import confluir
from confluir.frontends.torch_version import NEWEST, OLDEST


@pytest.mark.parametrize(("extra", "package"), [("onnx", "onnx"), ("ort", "onnxruntime"), ("helion", "helion")])
def test_a_plug_in_names_the_extra_that_it_lacks(monkeypatch, extra, package):
    monkeypatch.delitem(sys.modules, f"confluir.{extra}", raising=False)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ModuleNotFoundError, match=f"needs {package}; install Confluir's `{extra}` extra"):
        import_module(f"confluir.{extra}")


@pytest.mark.parametrize("version", ["2.12.1+cpu", "2.17.0.dev20270101", "1.13.1"])
def test_each_way_in_refuses_an_unsupported_torch(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    refusal = re.escape(f"torch {version} is not supported: Confluir needs torch 2.13 to 2.16")
    for frontend in ("export", "torchscript", "lazy"):
        with pytest.raises(confluir.UnsupportedError, match=refusal):
            confluir.compile(torch.nn.ReLU(), (torch.ones(2),), frontend=frontend)
    for package in ("dynamo", "lazy", "helion"):
        monkeypatch.delitem(sys.modules, f"confluir.{package}", raising=False)
        with pytest.raises(confluir.UnsupportedError, match=refusal):
            import_module(f"confluir.{package}")


def test_the_torch_extra_installs_the_supported_versions():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    pin = f"torch>={OLDEST[0]}.{OLDEST[1]},<{NEWEST[0]}.{NEWEST[1] + 1}"
    assert project["optional-dependencies"]["torch"] == [pin]
