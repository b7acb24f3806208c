"""Many calls, many compiles and many threads: every result must be right, and memory flat. Exits with 1 on a miss."""

import argparse
import gc
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

import confluir
from benchmarks.goals import Goal
from benchmarks.markdown import conclude
from confluir import pi

CALLS, CYCLES, THREADS, CALLS_EACH = 100_000, 300, 8, 1000
WIDTH = 64
MOST_GROWTH = {"calls": 1e6, "cycles": 16e6}  # bytes; a leak of 16 bytes a call, or of 64 kB a cycle, is more


class Scorer(pi.nn.Module):
    """Written with `pi`, so that the threads are our own unless `--torch` brings libgomp's."""

    def __init__(self, hidden):
        super().__init__()
        self.first, self.second = pi.nn.Linear(WIDTH, hidden), pi.nn.Linear(hidden, 10)

    def forward(self, x):
        return self.second(self.first(x).relu()).softmax(-1)


def compiled(hidden):
    """An executable, and the same function in NumPy."""
    model = Scorer(hidden)
    w1, b1, w2, b2 = (parameter.numpy() for parameter in model.parameters())

    def reference(x):
        scores = np.exp(np.maximum(x @ w1.T + b1, 0) @ w2.T + b2)
        return scores / scores.sum(-1, keepdims=True)

    example = (np.zeros((8, WIDTH), np.float32),)
    return confluir.compile(model, example, dynamic_shapes={"x": {0: "rows"}}, threads=2), reference


def is_right(executable, reference, rng, most_rows):
    x = rng.standard_normal((rng.integers(most_rows), WIDTH), np.float32)
    actual, expected = executable(x), reference(x)
    return actual.shape == expected.shape and np.allclose(actual, expected, rtol=1e-4, atol=1e-6)


def footprint():
    """The private bytes and the open files of this process and its workers. Pages of libraries come and go."""
    gc.collect()
    family = [process := psutil.Process(), *process.children(recursive=True)]
    private = sum(usage.rss - usage.shared for usage in map(psutil.Process.memory_info, family))
    return np.array([private, sum(map(psutil.Process.num_fds, family))])


def repeated(what, count, step):
    """A tenth more come first, to fill the bounded caches."""
    wrong = sum(not step(number) for number in range(count // 10))
    before = footprint()
    wrong += sum(not step(number) for number in range(count // 10, count + count // 10))
    grown, files = footprint() - before
    text = f"{count:,} {what} are right, and add under {MOST_GROWTH[what] / 1e6:g} MB and no open file"
    is_met = not wrong and grown < MOST_GROWTH[what] and files <= 0
    return Goal(text, f"{wrong} wrong, {grown / 1e6:+.2f} MB, {files:+} files", is_met)


def calls():
    pair, rng = compiled(128), np.random.default_rng(0)
    return repeated("calls", CALLS, lambda number: is_right(*pair, rng, 40 if number % 50 else 1000))


def cycles():
    """Each compiles another program, saves it, loads it, runs both and drops them."""
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:

        def cycle(number):
            executable, reference = compiled(2000 - number)
            executable.save(path := Path(folder, "model.cfl"))
            return all(is_right(each, reference, rng, 100) for each in (executable, confluir.load(path)))

        return repeated("cycles", CYCLES, cycle)


def threads():
    pair = compiled(512)

    def wrong_results(seed):
        rng = np.random.default_rng(seed)
        return sum(not is_right(*pair, rng, 600) for _ in range(CALLS_EACH))

    with ThreadPoolExecutor(THREADS) as pool:
        wrong = sum(pool.map(wrong_results, range(THREADS)))
    return Goal(f"{THREADS} threads x {CALLS_EACH:,} calls on differing inputs are right", f"{wrong} wrong", not wrong)


def main():
    parts = {part.__name__: part for part in (calls, cycles, threads)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--torch", action="store_true", help="import torch first, and so run on libgomp's threads")
    options = parser.parse_args()
    if options.torch:
        import torch  # noqa: F401
    goals = [parts[name]() for name in options.only]
    return conclude(goals, "Soak")


if __name__ == "__main__":
    sys.exit(main())
