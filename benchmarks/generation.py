"""Time greedy generation beside eager `generate`, and compare the tokens. Exits with 1 if a goal is missed."""

import sys

import torch

from benchmarks.engines import THREADS
from benchmarks.goals import Goal
from benchmarks.isolation import keep_to_cores
from benchmarks.markdown import conclude, print_table
from benchmarks.timing import seconds_of, take_turns
from examples.generate import MODELS, NEW_TOKENS, PROMPT, Generator, encode, load

ROUNDS, LEAST_SPEED = 3, 1.5


def eager_tokens(model, tokens):
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": [], "pad_token_id": 0}
    return model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)[0, tokens.shape[1] :].tolist()


def measure(name):
    """Tokens a second, the prompt included, for Confluir and for eager; and whether the tokens agree."""
    model, tokenizer = load(name)
    tokens = encode(tokenizer, PROMPT)
    generate = Generator(model, capacity=tokens.shape[1] + NEW_TOKENS)
    calls = [lambda: list(generate(tokens, NEW_TOKENS)), lambda: eager_tokens(model, tokens)]
    agree = calls[0]() == calls[1]()
    turns = [lambda call=call: [seconds_of(call)] for call in calls]
    return *(NEW_TOKENS / seconds for seconds in take_turns(turns, ROUNDS)), agree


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
    return conclude(goals)


if __name__ == "__main__":
    sys.exit(main())
