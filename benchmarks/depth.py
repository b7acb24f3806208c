"""The time and memory to compile ten times the usual depth, each in a process of its own. Exits with 1 on a miss."""

import sys

import psutil
import torch
import transformers

import confluir
from benchmarks.engines import THREADS, Build
from benchmarks.goals import Goal
from benchmarks.isolation import EngineProcess
from benchmarks.markdown import print_goals, print_table
from benchmarks.measure import checked_error

USUAL, DEEP = 12, 120
LARGEST_RATIO = 15


def bert(layers):
    sizes = {"hidden_size": 256, "num_attention_heads": 8, "intermediate_size": 1024, "vocab_size": 1000}
    return transformers.BertModel(transformers.BertConfig(num_hidden_layers=layers, **sizes)).eval()


def set_up(layers, folder):
    torch.set_grad_enabled(False)
    ids = torch.randint(1000, (1, 128))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    confluir.compile(bert(1), kwargs=inputs)  # pays for imports and for the workers, which would flatter the ratios
    model = bert(layers)
    expected = model(**inputs).last_hidden_state
    family = [process := psutil.Process(), *process.children(recursive=True)]
    before = sum(member.memory_info().rss for member in family)

    def compile():
        executable = confluir.compile(model, kwargs=inputs, threads=THREADS)
        return lambda: [executable(**inputs).last_hidden_state, expected, before]

    return Build(compile)


def measure(layers):
    """The seconds, and the bytes by which the process and its workers grew."""
    print(f"BERT of depth {layers}: compiling", file=sys.stderr, flush=True)
    with EngineProcess(set_up, layers, None) as process:
        compiled = process.wait_until_compiled()
    actual, expected, before = compiled.outputs
    checked_error([actual], [expected])
    return compiled.seconds, process.peak_bytes - int(before)


def main():
    results = {layers: measure(layers) for layers in (USUAL, DEEP)}
    rows = [[str(layers), f"{seconds:.1f}", f"{grown / 1e6:.0f}"] for layers, (seconds, grown) in results.items()]
    print_table("Compiling BERT, width 256, 128 tokens", ["Layers", "Time, s", "Memory added at the peak, MB"], rows)
    goals = []
    for what, usual, deep in zip(("time", "memory"), *results.values(), strict=True):
        text = f"{DEEP} layers take at most {LARGEST_RATIO}x the {what} of {USUAL}"
        goals.append(Goal(text, f"{deep / usual:.1f}x", deep / usual <= LARGEST_RATIO))
    print_goals("Goals", goals)
    return 0 if all(goal.is_met for goal in goals) else 1


if __name__ == "__main__":
    sys.exit(main())
