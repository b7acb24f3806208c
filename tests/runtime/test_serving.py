"""Pickles, worker processes, quotas, interrupts and failed allocations."""

import copy
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections import OrderedDict
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import confluir
from confluir.ir.passes import interruptible
from confluir.runtime import host
from tests.helpers import assert_same


@pytest.fixture(scope="module")
def model():
    return nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 8)).requires_grad_(False)


@pytest.fixture(scope="module")
def executable(model):
    return confluir.compile(model, (torch.randn(64, 256),), dynamic_shapes=[{0: "n"}], threads=2)


@dataclass
class Pair:
    first: torch.Tensor
    second: object


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(100_000))

    def forward(self, x):
        total = self.total.add_(x)
        return Pair(total[-1] - total[0], OrderedDict(best=total.max(0), dtype=x.dtype))


@pytest.fixture(scope="module")
def running():
    return confluir.compile(Running(), (torch.ones(()),))


def test_a_copy_keeps_the_classes_and_has_state_of_its_own(running):
    original, one = copy.copy(running), torch.ones(())
    original(one)
    for twin in (pickle.loads(pickle.dumps(original)), copy.deepcopy(original), copy.copy(original), original):
        result = twin(one)
        assert (type(result), type(result.second), result.second["dtype"]) == (Pair, OrderedDict, torch.float32)
        assert result.second["best"].values == 2


def test_a_class_that_does_not_pickle_becomes_a_plain_container():
    @dataclass
    class Local:
        value: torch.Tensor

    x = torch.randn(3)
    assert_same(pickle.loads(pickle.dumps(confluir.compile(lambda x: Local(-x), (x,))))(x), {"value": -x})


def test_weights_can_travel_beside_the_pickle(model, executable):
    buffers, x = [], torch.randn(9, 256)
    data = pickle.dumps(executable, protocol=5, buffer_callback=buffers.append)
    twin = pickle.loads(data, buffers=buffers)
    assert twin._prepared.address == executable._prepared.address and "threads=2" in repr(twin)
    assert_same(twin(x), model(x))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_process_pool(model, executable, method):
    inputs = [torch.randn(rows, 256) for rows in (1, 70, 200)]
    executable(inputs[-1])
    with multiprocessing.get_context(method).Pool(1) as pool:
        results = pool.map_async(executable, [x.numpy() for x in inputs], chunksize=1).get(timeout=120)
    assert_same(list(map(torch.from_numpy, results)), list(map(model, inputs)))


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_dataloader_workers(model, executable, method):
    batches = torch.randn(4, 100, 256)
    executable(batches[0])
    options = {"num_workers": 2, "multiprocessing_context": method, "timeout": 120}
    assert_same(list(DataLoader(batches, batch_size=None, collate_fn=executable, **options)), list(model(batches)))


def test_forking_while_another_thread_updates_the_state(running):
    busy, one, stop = copy.copy(running), np.ones((), np.float32), threading.Event()

    def keep_calling():
        while not stop.wait(1e-4):
            busy(one)

    def in_child():
        assert busy(one).first == 0  # every element has had the same number of updates

    caller = threading.Thread(target=keep_calling)
    caller.start()
    try:
        for _ in range(8):
            child = multiprocessing.get_context("fork").Process(target=in_child)
            child.start()
            child.join(timeout=60)
            child.kill()
            assert child.exitcode == 0
    finally:
        stop.set()
        caller.join()


def test_the_default_number_of_threads_is_that_of_the_process_that_runs(running, monkeypatch):
    data, before = pickle.dumps(running), os.sched_getaffinity(0)
    monkeypatch.delenv("CONFLUIR_NUM_THREADS", raising=False)
    os.sched_setaffinity(0, {min(before)})
    try:
        assert "threads=1" in repr(pickle.loads(data))
    finally:
        os.sched_setaffinity(0, before)
    monkeypatch.setattr(host, "cpu_quota", lambda: 1)
    assert host.thread_count(None) == 1


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/pod/job", {"pod/cpu.max": "300000 100000", "pod/job/cpu.max": "800000 100000"}, 3),
        ("0::/not/mounted", {"cpu.max": "1000 100000"}, 1),
        ("4:cpu,cpuacct:/docker/1\n0::/", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        ("", {}, None),
    ],
)
def test_container_quotas(tmp_path, groups, files, expected):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert host.cpu_quota(tmp_path) == expected


INTERRUPTED = """
import os, signal, numpy, psutil, confluir
from confluir.ir import passes

open("add.mlir", "w").write('''func.func @main(%x: tensor<3xf32>) -> tensor<3xf32> {
  %y = arith.addf %x, %x : tensor<3xf32>
  return %y : tensor<3xf32> }''')
signal.signal(signal.SIGINT, signal.default_int_handler)
receive = passes._Worker.receive
passes._Worker.receive = lambda worker: (os.killpg(os.getpid(), signal.SIGINT), receive(worker))[1]
try:
    confluir.compile("add.mlir")
except KeyboardInterrupt:
    print("workers left:", psutil.Process().children())
passes._Worker.receive = receive
print(confluir.compile("add.mlir")(numpy.ones(3, "float32")))
"""


def test_an_interrupt_stops_a_compile_and_all_workers(tmp_path):
    command, pipes = [sys.executable, "-c", INTERRUPTED], {"stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True, **pipes) as process:
        assert process.communicate(timeout=120)[0] == "workers left: []\n[2. 2. 2.]\n"
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)  # signal 0 only asks whether the group exists


def test_an_interrupt_within_a_finalizer_is_not_lost():
    class Interrupted:
        def __del__(self):
            raise KeyboardInterrupt

    hook, handler = sys.unraisablehook, signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt), interruptible():
        Interrupted()
        for _ in range(3000):
            time.sleep(0.01)
    signal.signal(signal.SIGINT, handler)
    assert sys.unraisablehook is hook


def test_a_failed_allocation_is_a_memory_error():
    def grow(x, rows, columns):
        return x[:1].expand(rows, 1) + 1, (x[:1] * torch.arange(columns)).cumsum(0).sum()

    x = torch.ones(4)
    executable = confluir.compile(grow, (x, 3, 5), dynamic_shapes=[{0: "n"}, "rows", "columns"])
    for given in (x, x.numpy()):
        for size in (1 << 50, 1 << 62):
            for sizes in ((size, 5), (3, size)):  # a result, and the arena
                with pytest.raises(MemoryError):
                    executable(given, *sizes)
    for expanded in (x[:1].expand(1 << 50), np.broadcast_to(x[:1].numpy(), 1 << 50)):
        with pytest.raises(MemoryError):
            executable(expanded, 3, 5)
    assert_same(executable(x, 4, 6), grow(x, 4, 6))
