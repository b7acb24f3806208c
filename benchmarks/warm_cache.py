"""The compile time that follows capture, with an empty cache and then in a new process. Exits with 1 on a miss."""

import argparse
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import confluir
from benchmarks import models
from benchmarks.engines import THREADS, Build
from benchmarks.goals import Goal
from benchmarks.isolation import EngineProcess
from benchmarks.markdown import conclude, print_table
from benchmarks.measure import checked_error
from benchmarks.rows import ROWS
from confluir.ir.passes import start_workers

LEAST_SHARE_REMOVED = 0.8


def after_capture(row, folder):
    os.environ.update(CONFLUIR_CACHE_DIR=str(folder), CONFLUIR_CACHE_SIZE="1G")
    start_workers()  # `compile` has them boot during capture
    module, args = models.load(row)
    program, expected = confluir.capture(module, args), [output.detach().numpy() for output in module(*args)]

    def compile():
        executable = confluir.compile(program, threads=THREADS)
        return partial(checked_error_of, executable, args, expected)

    return Build(compile)


def checked_error_of(executable, args, expected):
    return [checked_error(executable(*args), expected)]


def seconds(row, folder):
    print(f"{row.title}: compiling", file=sys.stderr, flush=True)
    with EngineProcess(after_capture, row, folder) as process:
        return process.wait_until_compiled().seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=["minilm-128", "resnet-50"])
    rows, shares = [], []
    for row in map(ROWS.get, parser.parse_args().rows):
        with tempfile.TemporaryDirectory() as folder:
            cold, warm = seconds(row, Path(folder)), seconds(row, Path(folder))
        shares.append(1 - warm / cold)
        rows.append([row.title, f"{cold:.2f}", f"{warm:.2f}", f"{shares[-1]:.0%}"])
    print_table("From a captured program to its first result", ["Model", "Cold, s", "Warm, s", "Removed"], rows)
    text = f"A warm cache removes at least {LEAST_SHARE_REMOVED:.0%} of the time"
    goal = Goal(text, f"at worst {min(shares):.0%}", min(shares) >= LEAST_SHARE_REMOVED)
    return conclude([goal])


if __name__ == "__main__":
    sys.exit(main())
