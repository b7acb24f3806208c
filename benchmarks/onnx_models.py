"""Time ONNX exports beside the same models compiled from PyTorch, and the provider beside the direct call.

Exits with 1 if a goal is missed.
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import onnxruntime
import torch

import confluir.ort
from benchmarks import models
from benchmarks.engines import THREADS
from benchmarks.goals import Goal
from benchmarks.isolation import keep_to_cores
from benchmarks.markdown import conclude, print_table
from benchmarks.measure import checked_error
from benchmarks.rows import ROWS
from benchmarks.timing import SETTLE_SECONDS, median_seconds

MOST_FOR_ONNX, MOST_FOR_PROVIDER = 1.05, 1.10
COLUMNS = ["From PyTorch", "From ONNX", "Provider", "ONNX Runtime"]


def main():
    options = _parse_arguments()
    keep_to_cores(THREADS)
    torch.set_num_threads(THREADS)
    table, goals = [], []
    for row in map(ROWS.get, options.rows):
        print(f"{row.title}: exporting and compiling", file=sys.stderr, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            calls, kernels = _calls(row, Path(folder) / "model.onnx", options.exporter)
            seconds = median_seconds(calls, options.rounds, options.seconds, SETTLE_SECONDS)
        table.append([row.title, *(f"{value * 1e3:.2f}" for value in seconds), " / ".join(map(str, kernels))])
        from_torch, from_onnx, provider, _ = seconds
        goals.append(_goal(f"{row.title}: ONNX", "PyTorch", from_onnx / from_torch, MOST_FOR_ONNX))
        goals.append(_goal(f"{row.title}: the provider", "the direct call", provider / from_onnx, MOST_FOR_PROVIDER))
    print_table(f"Median latency, ms; {THREADS} threads, f32, batch 1", ["Model", *COLUMNS, "Kernels"], table)
    return conclude(goals)


def _parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.onnx_models", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--exporter", choices=models.EXPORTERS, default="dynamo")
    parser.add_argument("--rounds", type=int, default=5, help="how many turns each call gets (default: 5)")
    parser.add_argument("--seconds", type=float, default=0.2, help="the length of a turn (default: 0.2)")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    return options


def _calls(row, path, exporter):
    """A call for each column, checked against ONNX Runtime's, and how many kernels each of ours runs."""
    module, args = models.load(row)
    models.export(module, args, path, exporter)
    feed = row.inputs()
    from_torch = confluir.compile(module, args, threads=THREADS)
    from_onnx = confluir.compile(path, kwargs=feed, threads=THREADS)
    ours, theirs = onnxruntime.SessionOptions(), onnxruntime.SessionOptions()
    ours.intra_op_num_threads = theirs.intra_op_num_threads = THREADS
    ours.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    provider = confluir.ort.session(path, ours)
    peer = onnxruntime.InferenceSession(path, theirs, providers=["CPUExecutionProvider"])

    calls = [
        partial(from_torch, *feed.values()),
        partial(from_onnx, *feed.values()),
        partial(provider.run, None, feed),
        partial(peer.run, None, feed),
    ]
    for call in calls[:-1]:
        checked_error(call(), peer.run(None, feed))
    (region,) = confluir.ort.explain(provider).claimed
    return calls, [len(holder.report.kernels) for holder in (from_torch, from_onnx, region)]


def _goal(subject, peer, ratio, most):
    return Goal(f"{subject} is within {most - 1:.0%} of {peer}", f"{ratio - 1:+.1%}", ratio <= most)


if __name__ == "__main__":
    sys.exit(main())
