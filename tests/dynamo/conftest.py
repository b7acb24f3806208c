import pytest
import torch

from confluir.dynamo import segment


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.fixture
def built(monkeypatch):
    """The executables that are built during the test."""
    executables, build = [], segment.build
    monkeypatch.setattr(segment, "build", lambda *args, **kw: executables.append(build(*args, **kw)) or executables[-1])
    return executables
