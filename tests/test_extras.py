import sys
from importlib import import_module

import pytest


@pytest.mark.parametrize(("extra", "package"), [("onnx", "onnx"), ("ort", "onnxruntime"), ("helion", "helion")])
def test_a_plug_in_names_the_extra_that_it_lacks(monkeypatch, extra, package):
    monkeypatch.delitem(sys.modules, f"confluir.{extra}", raising=False)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ModuleNotFoundError, match=f"needs {package}; install Confluir's `{extra}` extra"):
        import_module(f"confluir.{extra}")
