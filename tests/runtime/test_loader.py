"""Finding the system's functions."""

import ctypes
from types import SimpleNamespace

import pytest

import confluir
from confluir.runtime import loader


def test_semaphores_are_found_where_glibc_had_them_before_2_34(monkeypatch):
    sem_post = ctypes.CDLL(None).sem_post

    def old_library(name):
        return SimpleNamespace(sem_post=sem_post) if name == "libpthread.so.0" else SimpleNamespace()

    monkeypatch.setattr(ctypes, "CDLL", old_library)
    find = loader.system_function.__wrapped__
    assert find("sem_post") == loader.address_of(sem_post)
    with pytest.raises(confluir.ArtifactError, match="needs 'absent', which no system library provides"):
        find("absent")
