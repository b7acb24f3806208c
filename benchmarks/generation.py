"""Time greedy generation beside eager `generate`, and compare the tokens. Exits with 1 if a goal is missed."""

import statistics
import sys
import time

import torch

from benchmarks.goals import Goal
from benchmarks.isolation import keep_to_cores
from benchmarks.markdown import print_goals, print_table
from examples.generate import MODELS, NEW_TOKENS, PROMPT, Generator, encode, load

THREADS, ROUNDS, LEAST_SPEED = 2, 3, 1.5


def eager_tokens(model, tokens):
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": [], "pad_token_id": 0}
    return model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)[0, tokens.shape[1] :].tolist()


def measure(name):
    """Tokens a second, the prompt included, for Confluir and for eager; and whether the tokens agree."""
    model, tokenizer = load(name)
    tokens = encode(tokenizer, PROMPT)
    generate = Generator(model, capacity=tokens.shape[1] + NEW_TOKENS)
    calls = [lambda: list(generate(tokens, NEW_TOKENS)), lambda: eager_tokens(model, tokens)]
    agree, rates = calls[0]() == calls[1](), [[], []]
    for _ in range(ROUNDS):
        for call, own in zip(calls, rates, strict=True):
            start = time.perf_counter()
            own.append(len(call()) / (time.perf_counter() - start))
    return *map(statistics.median, rates), agree


def main():
    keep_to_cores(THREADS)
    torch.set_num_threads(THREADS)
    rows, goals = [], []
    for name in MODELS:
        ours, eager, agree = measure(name)
        rows.append([name, f"{eager:.1f}", f"{ours:.1f}", f"{ours / eager:.2f}x"])
        goals.append(Goal(f"{name} writes eager's {NEW_TOKENS} tokens", "yes" if agree else "no", agree))
        goals.append(Goal(f"{name} reaches {LEAST_SPEED}x eager", f"{ours / eager:.2f}x", ours >= LEAST_SPEED * eager))
    print_table("Greedy generation, tokens a second", ["Model", "Eager", "Confluir", "Speed"], rows)
    print_goals("Goals", goals)
    return 0 if all(goal.is_met for goal in goals) else 1


if __name__ == "__main__":
    sys.exit(main())
