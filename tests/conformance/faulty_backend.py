"""A backend for `x + 1` that goes wrong in a different way for each length of `x`."""

import ctypes
import os
import re
import subprocess
from pathlib import Path

import numpy as np

name = "faulty"
ir = "raw"
takes_text = True

FAULTS = ["none", "values", "dtype", "shape", "count", "segfault", "hang", "exit", "refusal", "error", "abort", "nan"]


def compile(module, ir):
    fault = FAULTS[int(re.search(r"vtensor<\[(\d+)\]", module.read_text())[1]) - 2]
    if fault == "refusal":
        raise NotImplementedError("no adder on this chip")
    if fault == "abort":
        os.write(2, b"assertion failed: <b>tile</b> \x1b[31mfits\x00\n")
        os.abort()
    return fault.encode()


def load(artifact):
    if artifact == b"error":
        raise RuntimeError("the device is on fire")
    return artifact.decode()


def run(fault, inputs):
    result = inputs[0] + 1
    if fault in ("values", "nan"):
        result[[0, 2]] += [0.5, 2 if fault == "values" else np.nan]
    elif fault == "segfault":
        ctypes.string_at(0)
    elif fault == "hang":
        with subprocess.Popen(["sleep", "1000"]) as simulator:
            Path("pids.part").write_text(f"{os.getpid()} {simulator.pid}")
            Path("pids.part").rename("pids")
    elif fault == "exit":
        os._exit(0)
    return {"dtype": [result.astype(np.float64)], "shape": [result[None]], "count": []}.get(fault, [result])
