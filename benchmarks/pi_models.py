"""Time pi's import, its capture of BERT, and its two examples beside the same models compiled from PyTorch.

Exits with 1 if a goal is missed.
"""

import statistics
import subprocess
import sys
from functools import partial

import confluir
from benchmarks import models
from benchmarks.engines import THREADS
from benchmarks.goals import Goal
from benchmarks.isolation import keep_to_cores
from benchmarks.markdown import conclude, print_table
from benchmarks.measure import checked_error
from benchmarks.rows import ROWS
from benchmarks.timing import median_seconds
from examples import pi_bert, pi_resnet

MOST_IMPORT_SECONDS, MOST_CAPTURE_SECONDS, MOST_RATIO = 0.5, 2, 1.05
PROCESSES, ROUNDS, SECONDS = 5, 15, 0.15
EXAMPLES = {"minilm-128": pi_bert, "minilm-16": pi_bert, "resnet-50": pi_resnet}

_CAPTURE_SET_UP = """
import confluir
from examples import pi_bert
model, inputs = pi_bert.load(), pi_bert.tokenize(pi_bert.SENTENCES)
"""
_CAPTURE = "confluir.capture(model, kwargs=inputs, dynamic_shapes={name: ['batch', 'length'] for name in inputs})"


def seconds_in_a_new_process(statement, set_up=""):
    code = f"import time\n{set_up}\nstart = time.perf_counter()\n{statement}\nprint(time.perf_counter() - start)"
    return float(subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE).stdout)


def compare(row, example):
    """The median latency and the number of kernels, from pi and from PyTorch."""
    module, args = models.load(row)
    arrays = tuple(row.inputs().values())
    executables = [
        confluir.compile(example.load(), arrays, threads=THREADS),
        confluir.compile(module, args, threads=THREADS),
    ]
    expected = [tensor.detach().numpy() for tensor in module(*args)]
    for executable in executables:
        outputs = executable(*arrays)
        checked_error(outputs if isinstance(outputs, tuple) else [outputs], expected)
    seconds = median_seconds([partial(executable, *arrays) for executable in executables], ROUNDS, SECONDS)
    return seconds, [len(executable.report.kernels) for executable in executables]


def main():
    keep_to_cores(THREADS)
    importing = statistics.median(seconds_in_a_new_process("import confluir.pi") for _ in range(PROCESSES))
    capturing = seconds_in_a_new_process(_CAPTURE, _CAPTURE_SET_UP)
    goals = [
        Goal(
            f"`import confluir.pi` takes under {MOST_IMPORT_SECONDS} s",
            f"{importing:.2f} s",
            importing < MOST_IMPORT_SECONDS,
        ),
        Goal(
            f"A first capture of BERT, with dynamic sizes, takes under {MOST_CAPTURE_SECONDS} s",
            f"{capturing:.2f} s",
            capturing < MOST_CAPTURE_SECONDS,
        ),
    ]
    table = []
    for name, example in EXAMPLES.items():
        (ours, theirs), kernels = compare(ROWS[name], example)
        table.append([ROWS[name].title, f"{ours * 1e3:.2f}", f"{theirs * 1e3:.2f}", " / ".join(map(str, kernels))])
        text = f"{ROWS[name].title}: pi is within {MOST_RATIO - 1:.0%} of PyTorch's model"
        goals.append(Goal(text, f"{ours / theirs - 1:+.1%}", ours / theirs <= MOST_RATIO))
    print_table(
        f"Median latency, ms; {THREADS} threads, f32, batch 1", ["Model", "From pi", "From PyTorch", "Kernels"], table
    )
    return conclude(goals)


if __name__ == "__main__":
    sys.exit(main())
