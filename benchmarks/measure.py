"""Measures one row on several engines: compile, check against eager, then time."""

import contextlib
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.engines import ENGINES, onnx_export
from benchmarks.isolation import EngineError, EngineProcess, time_calls

TOLERANCE = 1e-3
SETTLE_SECONDS = 0.2  # an idle thread pool spins for a while before it sleeps


@dataclass(frozen=True)
class Measurement:
    latency_seconds: float
    compile_seconds: float
    peak_bytes: int
    error: float


@dataclass(frozen=True)
class RowResult:
    title: str
    weight_bytes: int
    measurements: dict[str, Measurement]  # by engine
    failures: dict[str, str]
    work: tuple[int, int] = (0, 0)


def measure_row(row, engines, rounds, seconds):
    """`engines` starts with eager, which the others are checked against."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        needs_onnx = any(ENGINES[name].reads_onnx for name in engines)
        export_seconds, export_bytes = _export(row, folder) if needs_onnx else (0, 0)

        processes, compiled, errors, failures = {}, {}, {}, {}
        for name in engines:
            _progress(row, f"compiling for {ENGINES[name].title}")
            process = stack.enter_context(EngineProcess(ENGINES[name].set_up, row, folder))
            try:
                compiled[name] = process.wait_until_compiled()
                errors[name] = checked_error(compiled[name].outputs, compiled["eager"].outputs)
                processes[name] = process
            except EngineError as failure:
                failures[name] = str(failure)
                if name == "eager":
                    return RowResult(row.title, 0, {}, failures)

        _progress(row, "timing")
        latencies = _median_latencies(processes, rounds, seconds)

    measurements = {}
    for name, process in processes.items():
        extra_seconds, other_peak = (export_seconds, export_bytes) if ENGINES[name].reads_onnx else (0, 0)
        compile_seconds, peak_bytes = compiled[name].seconds + extra_seconds, max(process.peak_bytes, other_peak)
        measurements[name] = Measurement(latencies[name], compile_seconds, peak_bytes, errors[name])
    return RowResult(row.title, compiled["eager"].weight_bytes, measurements, failures, compiled["eager"].work)


def _export(row, folder):
    """The time and memory that the export takes. If it fails, so do the engines that look for its file."""
    _progress(row, "exporting to ONNX")
    with contextlib.suppress(EngineError), EngineProcess(onnx_export, row, folder) as process:
        return process.wait_until_compiled().seconds, process.peak_bytes
    return 0, 0


def checked_error(actual, expected):
    kinds, expected_kinds = ([f"{a.dtype}{list(a.shape)}" for a in arrays] for arrays in (actual, expected))
    if kinds != expected_kinds:
        raise EngineError(f"it returned {kinds}, not {expected_kinds}")
    error = np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in zip(actual, expected, strict=True)])
    if not error <= TOLERANCE:
        raise EngineError(f"it is off by {error:.1e} of the largest output")
    return float(error)


def median_seconds(calls, rounds=7, seconds=0.2):
    """Of calls in this process. They take turns, because the machine's speed drifts."""
    samples = [[] for _ in calls]
    for _ in range(rounds):
        for call, own in zip(calls, samples, strict=True):
            own += time_calls(call, seconds)
    return [statistics.median(own) for own in samples]


def _median_latencies(processes, rounds, seconds):
    """The engines take short turns, so that a machine whose speed drifts favours none."""
    samples = {name: [] for name in processes}
    for _ in range(rounds):
        for name, process in processes.items():
            time.sleep(SETTLE_SECONDS)
            samples[name] += process.time_calls(seconds)
    return {name: statistics.median(times) for name, times in samples.items()}


def _progress(row, text):
    print(f"{row.title}: {text}", file=sys.stderr, flush=True)
