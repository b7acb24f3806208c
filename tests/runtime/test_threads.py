"""Threads, forks and processes without torch."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import confluir
from tests.helpers import assert_same


@pytest.fixture(scope="module")
def model():
    return nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256), nn.Softmax(-1)).requires_grad_(False)


@pytest.fixture(scope="module")
def program(model):
    return confluir.capture(model, (torch.randn(64, 256),), dynamic_shapes=[{0: "n"}])


@pytest.mark.parametrize("threads", [1, 3, 8])
def test_calls_from_several_threads(model, program, threads):
    executable = confluir.compile(program, threads=threads)
    inputs = [torch.randn(rows, 256) for rows in range(0, 200, 5)]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(executable, inputs)), list(map(model, inputs)))


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(50_000, dtype=torch.int32))

    def forward(self):
        return self.count.add_(1).max()


def test_calls_that_have_state_take_turns():
    executable = confluir.compile(Counter())
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(lambda _: executable().item(), range(200))) == list(range(1, 201))


def test_compiling_from_several_threads():
    x = torch.randn(5)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda n: confluir.compile(lambda x: x * n, (x,))(x), range(3)))
    assert_same(results, [x * n for n in range(3)])


def test_the_number_of_threads(program, monkeypatch):
    monkeypatch.setenv("CONFLUIR_NUM_THREADS", "5")
    assert "threads=5" in repr(confluir.compile(program))
    for wrong in (0, 1.5, True, 257):
        with pytest.raises(confluir.InputError, match=f"threads: expected an integer from 1 to 256, got {wrong}"):
            confluir.compile(program, threads=wrong)
    monkeypatch.setenv("CONFLUIR_NUM_THREADS", "many")
    with pytest.raises(confluir.InputError, match=r"CONFLUIR_NUM_THREADS: .* got 'many'"):
        confluir.compile(program)


def test_use_after_fork(model, program):
    executable, x = confluir.compile(program, threads=2), torch.randn(64, 256)
    expected = executable(x)

    def in_child():
        assert_same(executable(x), expected)
        assert_same(confluir.compile(program, threads=2)(x), expected)

    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join(timeout=120)
    child.kill()
    assert child.exitcode == 0
    assert_same(executable(x), model(x))


WITHOUT_TORCH = """
import os, sys
from concurrent.futures import ThreadPoolExecutor

import confluir
assert not {"torch", "torch_mlir"} & sys.modules.keys()

import numpy as np
x, expected = np.load("x.npy"), np.load("expected.npy")
executable = confluir.compile("model.mlir", threads=3)

def check(_=None):
    np.testing.assert_allclose(executable(x), expected, rtol=1e-4)

check()
with ThreadPoolExecutor(3) as pool:
    list(pool.map(check, range(30)))
if os.fork() == 0:
    check()
    print("threads in the child:", len(os.listdir("/proc/self/task")), flush=True)
    os._exit(0)
assert os.wait()[1] == 0
assert "torch" not in sys.modules and "libgomp" not in open("/proc/self/maps").read()
"""


def test_a_saved_file_runs_on_our_own_pool_without_torch(model, program, tmp_path):
    x = torch.randn(64, 256)
    program.save(tmp_path / "model.mlir")
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "expected.npy", model(x))
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", WITHOUT_TORCH]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (finished.returncode, finished.stdout, finished.stderr) == (0, "threads in the child: 3\n", "")
