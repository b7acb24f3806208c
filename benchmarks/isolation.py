"""Runs one engine in a process of its own, so that it has its own thread pool and its own peak of memory."""

import contextlib
import multiprocessing
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from benchmarks.timing import time_calls

_MEMORY_POLL_SECONDS = 0.1
_EXIT_SECONDS = 10


class EngineError(Exception):
    pass


@dataclass(frozen=True)
class Compiled:
    outputs: list[np.ndarray]
    seconds: float  # to the end of the first call, which is when some engines compile
    weight_bytes: int
    work: tuple[int, int]


class EngineProcess(contextlib.AbstractContextManager):
    def __init__(self, set_up, row, folder):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, set_up, row, folder))
        self._process.start()
        theirs.close()
        self.peak_bytes = 0

    def wait_until_compiled(self):
        # Helpers such as a C++ compiler come and go, so the sum has to be watched.
        is_done = False
        while not is_done:
            is_done = self._pipe.poll(_MEMORY_POLL_SECONDS)
            self.peak_bytes = max(self.peak_bytes, _family_peak_bytes(self._process.pid))
        return self._receive()

    def time_calls(self, seconds):
        self._pipe.send(seconds)
        return self._receive()

    def __exit__(self, exception_type, *details):
        self._pipe.close()
        self._process.join(0 if exception_type else _EXIT_SECONDS)
        self._process.kill()
        self._process.join()

    def _receive(self):
        try:
            return self._pipe.recv()
        except EOFError:
            self._process.join()
            raise EngineError(f"its process ended with status {self._process.exitcode}") from None


def keep_to_cores(count):
    """Confines this process and its children, since compilers start a helper for every core that they can see."""
    one_cpu_per_core = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        one_cpu_per_core.setdefault(siblings.read_text() if siblings.exists() else cpu, cpu)
    if len(one_cpu_per_core) >= count:
        os.sched_setaffinity(0, list(one_cpu_per_core.values())[:count])


def _serve(pipe, set_up, row, folder):
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    os.dup2(2, 1)  # stdout is for the tables
    build = set_up(row, folder)
    start = time.perf_counter()
    call = build.compile()
    outputs = call()
    seconds = time.perf_counter() - start
    pipe.send(Compiled([np.asarray(output) for output in outputs], seconds, build.weight_bytes, build.work))
    with contextlib.suppress(EOFError):
        while True:
            pipe.send(time_calls(call, pipe.recv()))


def _family_peak_bytes(pid):
    """The peaks of a process and its living descendants, summed. Shared pages count in each, so this errs high."""
    try:
        family = [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]
    except psutil.NoSuchProcess:
        return 0
    return sum(map(_peak_bytes, family))


def _peak_bytes(pid):
    try:
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    except OSError:  # it has just ended
        return 0
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith("VmHWM:"))
