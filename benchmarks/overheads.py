"""What dynamic shapes, a second thread and the call itself cost or gain. Exits with 1 if a goal is missed."""

import sys
import timeit
from functools import partial

import torch

import confluir
from benchmarks import models
from benchmarks.engines import THREADS
from benchmarks.goals import Goal
from benchmarks.isolation import keep_to_cores
from benchmarks.markdown import conclude, print_table
from benchmarks.measure import checked_error
from benchmarks.rows import ALL_ROWS
from benchmarks.timing import median_seconds

MOST_DYNAMIC_COST, LEAST_THREAD_GAIN, MOST_CALL_MICROSECONDS = 1.10, 1.8, 10
# The large rows, and the dimensions of their inputs that are made dynamic.
LARGE_ROWS = {
    "minilm-128": ("batch", "length"),
    "distilgpt2": ("batch", "length"),
    "resnet-50": ("batch",),
    "vit-base": ("batch",),
}


def measure(row, dimensions):
    """Seconds with static shapes, with dynamic ones, and with static ones on one thread."""
    module, args = models.load(row)
    static = confluir.capture(module, args)
    dynamic = confluir.capture(module, args, dynamic_shapes=models.dynamic_shapes(dimensions, args))
    variants = ((static, THREADS), (dynamic, THREADS), (static, 1))
    calls = [partial(confluir.compile(program, threads=threads), *args) for program, threads in variants]
    expected = module(*args)
    for call in calls:
        checked_error(call(), expected)
    return median_seconds(calls, rounds=9, seconds=0.15)


def call_microseconds():
    module, args = models.load(ALL_ROWS["tiny-mlp"])
    call = partial(confluir.compile(module, args, threads=THREADS), *args)
    checked_error(call(), module(*args))
    return sorted(timeit.repeat(call, number=1000, repeat=51))[25] * 1e3


def main():
    keep_to_cores(THREADS)
    torch.set_grad_enabled(False)
    table, goals = [], []
    for name, dimensions in LARGE_ROWS.items():
        title, (static, dynamic, alone) = ALL_ROWS[name].title, measure(ALL_ROWS[name], dimensions)
        table.append([title, ", ".join(dimensions), *(f"{seconds * 1e3:.2f}" for seconds in (static, dynamic, alone))])
        cost, gain = dynamic / static, alone / static
        goals.append(Goal(f"{title}: dynamic shapes cost at most 10%", f"{cost - 1:+.1%}", cost <= MOST_DYNAMIC_COST))
        goals.append(Goal(f"{title}: two threads give {LEAST_THREAD_GAIN}x", f"{gain:.2f}x", gain >= LEAST_THREAD_GAIN))
    cost = call_microseconds()
    goals.append(
        Goal(
            f"A tiny model's call takes under {MOST_CALL_MICROSECONDS} µs",
            f"{cost:.1f} µs",
            cost < MOST_CALL_MICROSECONDS,
        )
    )
    print_table("Median latency, ms", ["Model", "Dynamic sizes", "Static", "Dynamic", "One thread"], table)
    return conclude(goals)


if __name__ == "__main__":
    sys.exit(main())
