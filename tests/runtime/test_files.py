"""Files that change while they are in use, and saves that are killed."""

import fcntl
import gc
import os
import shutil
import signal
import subprocess
import sys
import zlib

import numpy as np
import pytest

import confluir
from confluir import pi
from confluir.runtime import files, snapshots

X = np.ones((1, 600), np.float32)


@pytest.fixture(scope="module", params=[8, 600], ids=["private", "shared"])
def models(request, tmp_path_factory):
    """Two files of one size, with other weights."""
    paths = [tmp_path_factory.mktemp("models") / name for name in ("first.cfl", "second.cfl")]
    for path in paths:
        confluir.compile(pi.nn.Linear(600, request.param), (X,)).save(path)
    assert (paths[0].stat().st_size >= snapshots.SMALLEST_SHARED) == (request.param == 600)
    return paths


def test_a_loaded_file_may_be_overwritten_and_truncated(models, tmp_path):
    first, second = (confluir.load(path)(X) for path in models)
    assert not np.array_equal(first, second)
    path = shutil.copy(models[0], tmp_path)
    old = confluir.load(path)
    shutil.copyfile(models[1], path)
    new = confluir.load(path)
    os.truncate(path, 0)
    np.testing.assert_array_equal([old(X), new(X)], [first, second])


def test_a_dropped_executable_keeps_no_descriptor(models):
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    confluir.load(models[0])(X)
    gc.collect()
    assert len(os.listdir("/proc/self/fd")) == before


def test_further_loads_of_a_file_take_no_descriptor(models):
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    first, *others = (confluir.load(models[0]) for _ in range(10))
    assert len(os.listdir("/proc/self/fd")) <= before + 2
    expected = first(X)
    del first
    np.testing.assert_array_equal(others[-1](X), expected)


HOLDER = """
import sys, confluir
executable = confluir.load(sys.argv[1])
print({line.split()[4] for line in open("/proc/self/maps") if "confluir-snapshot" in line}, flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("models", [600], indirect=True)
def test_processes_share_one_copy_even_when_its_maker_has_gone(models):
    def start():
        command = [sys.executable, "-c", HOLDER, models[0]]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    with start() as first:
        inodes = [first.stdout.readline()]
        with start() as second:
            inodes.append(second.stdout.readline())
            first.kill()
            first.wait()
            with start() as third:
                inodes.append(third.stdout.readline())
    assert len(set(inodes)) == 1 and inodes[0].strip("{'}\n").isdecimal()


def test_another_programs_locks_do_not_stop_a_snapshot(tmp_path):
    data = np.random.default_rng(0).bytes(snapshots.SMALLEST_SHARED + 5)
    (path := tmp_path / "data").write_bytes(data)
    with open(path, "r+b") as other, open(path, "rb") as file:
        fcntl.flock(other, fcntl.LOCK_EX)
        fcntl.lockf(other, fcntl.LOCK_EX)
        contents, checksum = snapshots.take(file.fileno(), len(data), checksum_from=16)
    assert contents.tobytes() == data and checksum == zlib.crc32(data[16:])


KILLED = """
import os, signal, sys
from confluir.runtime import files
if sys.argv[2] == "named":
    files._unnamed_file = lambda folder: None
with files.saving(sys.argv[1]) as file:
    file.write(b"half")
    file.flush()
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("draft", ["unnamed", "named"])
def test_a_killed_save_leaves_no_draft_for_ever(tmp_path, draft):
    (path := tmp_path / "model[1].cfl").write_bytes(b"old")
    assert subprocess.run([sys.executable, "-c", KILLED, path, draft]).returncode == -signal.SIGKILL
    assert path.read_bytes() == b"old"
    assert len(os.listdir(tmp_path)) == (2 if draft == "named" else 1)
    with files.saving(path) as file:
        file.write(b"new")
    assert os.listdir(tmp_path) == [path.name] and path.read_bytes() == b"new"


def test_a_save_leaves_the_draft_of_one_that_is_running(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_unnamed_file", lambda folder: None)
    with files.saving(path := tmp_path / "model.cfl") as slow:
        slow.write(b"slow")
        slow.flush()
        with files.saving(path) as quick:
            quick.write(b"quick")
    assert os.listdir(tmp_path) == [path.name] and path.read_bytes() == b"slow"
