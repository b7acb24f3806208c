import os
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pytest_configure(config):
    """No test sees the user's cache, nor code that was compiled before it patched the compiler."""
    folder = tempfile.TemporaryDirectory(prefix="confluir-cache-")
    config.add_cleanup(folder.cleanup)
    os.environ.update(CONFLUIR_CACHE_DIR=folder.name, CONFLUIR_CACHE_SIZE="0")


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    """Turns the cache on, in a folder of this test's own."""
    monkeypatch.setenv("CONFLUIR_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("CONFLUIR_CACHE_SIZE")
    return tmp_path / "cache"
