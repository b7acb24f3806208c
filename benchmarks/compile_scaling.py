"""Check that compile time grows no faster than a model's depth. Exits with 1 if it does."""

import sys
import time

import torch
import transformers

import confluir
from benchmarks.goals import Goal
from benchmarks.markdown import print_goals, print_table

SHALLOW, DEEP = 6, 12
LARGEST_RATIO = 2.5
ROUNDS = 2


def compile_seconds(layers):
    print(f"BERT of depth {layers}: compiling", file=sys.stderr, flush=True)
    config = transformers.BertConfig(
        num_hidden_layers=layers, hidden_size=384, num_attention_heads=12, intermediate_size=1536
    )
    model, ids = transformers.BertModel(config).eval(), torch.randint(config.vocab_size, (1, 128))
    start = time.perf_counter()
    confluir.compile(model, kwargs={"input_ids": ids, "attention_mask": torch.ones_like(ids)})
    return time.perf_counter() - start


def main():
    compile_seconds(1)  # pays for imports and for starting the workers, which would flatter the ratio
    rounds = [(compile_seconds(SHALLOW), compile_seconds(DEEP)) for _ in range(ROUNDS)]
    shallow, deep = map(min, zip(*rounds, strict=True))
    rows = [[str(SHALLOW), f"{shallow:.1f}"], [str(DEEP), f"{deep:.1f}"]]
    print_table("Compile time by depth: BERT, width 384, 128 tokens", ["Layers", f"Best of {ROUNDS}, s"], rows)
    text = f"{DEEP} layers take at most {LARGEST_RATIO}x as long to compile as {SHALLOW}"
    goal = Goal(text, f"{deep / shallow:.2f}x", deep / shallow <= LARGEST_RATIO)
    print_goals("Goal", [goal])
    return 0 if goal.is_met else 1


if __name__ == "__main__":
    sys.exit(main())
