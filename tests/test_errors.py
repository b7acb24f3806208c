import importlib
import pickle
import traceback

import pytest
import torch

import confluir


def subclasses(cls):
    return {cls, *(each for child in cls.__subclasses__() for each in subclasses(child))}


def test_what_torch_cannot_trace_is_shown_as_unsupported():
    with pytest.raises(confluir.UnsupportedError) as caught:
        confluir.compile(lambda x: x * torch.allclose(x, x), (torch.ones(2),))
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert traceback.format_exception_only(error)[0].startswith("confluir.errors.UnsupportedError: tracing failed")


def test_every_error_has_a_public_name():
    for package in ("pi", "dynamo", "onnx", "frontends.torchscript"):
        importlib.import_module(f"confluir.{package}")
    ours = [cls for cls in subclasses(confluir.Error) if cls.__module__.startswith("confluir.")]
    assert len(ours) > 10
    assert all(issubclass(cls, getattr(confluir, cls.__name__)) for cls in ours)
