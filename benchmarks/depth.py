"""How the time and memory of a compile grow with depth, each in a process of its own. Exits with 1 on a miss."""

import sys

import psutil
import torch
import transformers

import confluir
from benchmarks.engines import THREADS, Build
from benchmarks.goals import Goal
from benchmarks.isolation import EngineProcess
from benchmarks.markdown import conclude, print_table
from benchmarks.measure import checked_error

DEPTHS = 6, 12, 120
# What is compared, between which depths, and the largest ratio.
LIMITS = ("time", 6, 12, 2.5), ("time", 12, 120, 15), ("memory", 12, 120, 15)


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
    return {"time": compiled.seconds, "memory": process.peak_bytes - int(before)}


def main():
    results = {layers: measure(layers) for layers in DEPTHS}
    rows = [[str(layers), f"{cost['time']:.1f}", f"{cost['memory'] / 1e6:.0f}"] for layers, cost in results.items()]
    print_table("Compiling BERT, width 256, 128 tokens", ["Layers", "Time, s", "Memory added at the peak, MB"], rows)
    goals = []
    for what, shallow, deep, most in LIMITS:
        ratio = results[deep][what] / results[shallow][what]
        goals.append(
            Goal(f"{deep} layers take at most {most}x the {what} of {shallow}", f"{ratio:.1f}x", ratio <= most)
        )
    return conclude(goals)


if __name__ == "__main__":
    sys.exit(main())
