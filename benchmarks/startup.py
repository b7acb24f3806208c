"""From the start of a process to MiniLM's first result: a .cfl file against ONNX Runtime. Exits with 1 on a miss."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import confluir
from benchmarks import models
from benchmarks.engines import THREADS
from benchmarks.goals import Goal
from benchmarks.markdown import conclude, print_table
from benchmarks.measure import checked_error
from benchmarks.rows import ROWS

ROW = ROWS["minilm-128"]
ROUNDS = 9
MOST_SECONDS = 0.5

_SCRIPT = """
import os, time
import numpy as np
inputs = {{name: np.load(name + ".npy") for name in {names}}}
{first_result}
print(time.monotonic(), next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
np.savez("outputs.npz", *outputs)
"""
_FIRST_RESULT = {
    "Confluir": f"""
import confluir
outputs = confluir.load("model.cfl", threads={THREADS})(*inputs.values())
""",
    "ONNX Runtime": f"""
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = {THREADS}
outputs = onnxruntime.InferenceSession("model.onnx", options, providers=["CPUExecutionProvider"]).run(None, inputs)
""",
}


def write_files(folder):
    """Returns eager's outputs."""
    module, args = models.load(ROW)
    confluir.compile(module, args).save(folder / "model.cfl")
    models.export(module, args, folder / "model.onnx")
    for name, array in ROW.inputs().items():
        np.save(folder / name, array)
    with torch.no_grad():
        return [output.numpy() for output in module(*args)]


def start_once(engine, folder, expected):
    """The seconds and the peak of resident bytes, once the outputs have been checked."""
    script = _SCRIPT.format(names=list(ROW.inputs()), first_result=_FIRST_RESULT[engine])
    start = time.monotonic()  # all processes share this clock
    end, peak = subprocess.check_output([sys.executable, "-c", script], cwd=folder).split()
    with np.load(folder / "outputs.npz") as outputs:
        checked_error(list(outputs.values()), expected)
    return float(end) - start, 1024 * int(peak)


def main():
    with tempfile.TemporaryDirectory() as name:
        expected = write_files(folder := Path(name))
        rounds = [[start_once(engine, folder, expected) for engine in _FIRST_RESULT] for _ in range(ROUNDS)]
    medians = [[statistics.median(column) for column in zip(*runs, strict=True)] for runs in zip(*rounds, strict=True)]
    rows = [[name, f"{s:.3f}", f"{peak / 1e6:.0f}"] for name, (s, peak) in zip(_FIRST_RESULT, medians, strict=True)]
    header = ["Engine", f"Median of {ROUNDS}, s", "Peak memory, MB"]
    print_table(f"Process start to first result: {ROW.title}, files in the page cache", header, rows)
    (seconds, peak), (peer_seconds, peer_peak) = medians
    goals = [
        Goal(f"The first result comes in under {MOST_SECONDS} s", f"{seconds:.3f} s", seconds < MOST_SECONDS),
        Goal("It is no slower than ONNX Runtime", f"{seconds / peer_seconds:.2f}x its time", seconds <= peer_seconds),
        Goal("It peaks at less memory than ONNX Runtime", f"{peak / peer_peak:.2f}x its peak", peak < peer_peak),
    ]
    return conclude(goals)


if __name__ == "__main__":
    sys.exit(main())
