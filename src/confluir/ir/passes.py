"""Runs upstream's passes and LLVM in reused worker processes: bytecode in, bytes out."""

import _thread
import atexit
import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from importlib.util import find_spec
from multiprocessing import connection
from pathlib import Path
from typing import Any

from torch_mlir import ir

from confluir.errors import CompileError, UnsupportedError
from confluir.ir.context import to_bytecode
from confluir.runtime import host
from confluir.runtime.system import at_fork

_MAX_WORKERS = 8
_INTERRUPT_DELAY = 0.05  # seconds, for the hook that repeats it to have returned


class _Worker:
    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed in stop)
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path if entry)
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-m", "confluir.ir.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
        )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def fileno(self) -> int:
        """It becomes readable with the reply."""
        return self._process.stdout.fileno()

    def send(self, job: str, *arguments: Any) -> None:
        with contextlib.suppress(BrokenPipeError):  # `receive` reports the death
            pickle.dump((job, arguments), self._process.stdin)
            self._process.stdin.flush()

    def receive(self) -> bytes | str:
        """The result, or the text of an error."""
        try:
            return pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            status = self._process.wait()
            cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
            self._log.seek(0)
            return f"the compiler process died ({cause}) {self._log.read()[-1000:].decode(errors='replace')}".strip()

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        for stream in (self._process.stdin, self._process.stdout, self._log):
            with contextlib.suppress(BrokenPipeError):
                stream.close()


_idle: list[_Worker] = []


def _worker_count() -> int:
    return min(len(os.sched_getaffinity(0)), host.cpu_quota() or _MAX_WORKERS, _MAX_WORKERS)


def start_workers() -> None:
    """Let the workers boot while the caller does something else."""
    _idle.extend(_Worker() for _ in range(_worker_count() - len(_idle)))


def run_passes(module: ir.Module | bytes, passes: Sequence[str]) -> ir.Module:
    """A transformed copy of `module`, in the current context."""
    source = module if isinstance(module, bytes) else to_bytecode(module)
    return ir.Module.parse(_run("run_passes", source, passes))


def read_file(path: Path) -> ir.Module:
    """The module in a text or bytecode file, calls inlined. Upstream's parsers and verifiers can crash on a bad one."""
    return ir.Module.parse(_run("read_file", str(path.absolute())))


def compile_objects(
    modules: Iterable[tuple[ir.Module, Sequence[str], Sequence[str]]], architecture: str
) -> list[bytes]:
    """An ELF object for each module, given the passes that take it to LLVM and its functions.

    The workers start on the first ones while `modules` is still making the others.
    """
    require_llvm_for(architecture)
    with _Queue(_worker_count()) as queue:
        for module, passes, names in modules:
            if architecture == host.architecture():
                queue.add("compile_object", to_bytecode(module), passes, names)
            else:
                queue.add("cross_compile_object", to_bytecode(module), passes, architecture)
        return queue.results()


def require_llvm_for(architecture: str) -> None:
    if architecture != host.architecture() and find_spec("llvmlite") is None:
        raise UnsupportedError(
            f"compiling for {architecture} on {host.architecture()} needs llvmlite, which is not installed;"
            " install Confluir's `cross` extra"
        )


def _run(job: str, *arguments: Any) -> bytes:
    with _Queue(1) as queue:
        queue.add(job, *arguments)
        return queue.results()[0]


class _Queue(contextlib.AbstractContextManager["_Queue"]):
    """Jobs that go to the workers in order, to at most `width` at a time."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._waiting = deque[tuple[int, str, tuple[Any, ...]]]()
        self._busy: dict[_Worker, int] = {}
        self._results: list[bytes] = []

    def __exit__(self, *_: object) -> None:
        for worker in self._busy:
            worker.stop()  # it may be in the middle of a job

    def add(self, job: str, *arguments: Any) -> None:
        self._waiting.append((len(self._results), job, arguments))
        self._results.append(b"")
        self._advance(self._finished(timeout=0) if self._busy else [])

    def results(self) -> list[bytes]:
        while self._busy:
            self._advance(self._finished(timeout=None) if len(self._busy) > 1 else list(self._busy))
        return self._results

    def _finished(self, timeout: float | None) -> list[Any]:
        return connection.wait(list[Any](self._busy), timeout)

    def _advance(self, finished: Sequence[_Worker]) -> None:
        for worker in finished:
            reply, number = worker.receive(), self._busy.pop(worker)
            _idle.append(worker)
            if isinstance(reply, str):
                raise CompileError(reply)
            self._results[number] = reply
        while self._waiting and len(self._busy) < self._width:
            number, job, arguments = self._waiting.popleft()
            self._busy[worker := _take()] = number
            worker.send(job, *arguments)


def _take() -> _Worker:
    while True:
        try:
            worker = _idle.pop()
        except IndexError:
            return _Worker()
        if worker.alive:
            return worker
        worker.stop()


@atexit.register
def _stop_workers() -> None:
    with contextlib.suppress(IndexError):  # other threads take workers too
        while True:
            _idle.pop().stop()


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Ctrl-C within it is not lost, and leaves no worker behind, busy or idle."""
    report, is_main = sys.unraisablehook, threading.current_thread() is threading.main_thread()

    def repeat_interrupt(lost: Any) -> None:
        # Python drops what is raised in the callback of a weak reference, and a compile runs many of those.
        if not isinstance(lost.exc_value, KeyboardInterrupt):
            return report(lost)
        threading.Timer(_INTERRUPT_DELAY, _thread.interrupt_main).start()

    try:
        if is_main:
            sys.unraisablehook = repeat_interrupt
        yield
    except KeyboardInterrupt:
        _stop_workers()
        raise
    finally:
        if is_main:
            sys.unraisablehook = report


at_fork(after_in_child=_idle.clear)  # they are the parent's
