"""Time `torch.compile` on this backend: training beside Inductor, and inference beside `confluir.compile`.

Exits with 1 if a goal is missed. Most of the time goes to Inductor's compiles, which its cache spares later runs.
"""

import argparse
import copy
import sys
from functools import partial

import torch
import transformers

import confluir
from benchmarks import models
from benchmarks.engines import THREADS
from benchmarks.goals import Goal
from benchmarks.isolation import keep_to_cores
from benchmarks.markdown import conclude, print_table
from benchmarks.measure import TOLERANCE
from benchmarks.rows import ROWS
from benchmarks.timing import median_seconds

BATCH, TOKENS = 8, 128
INFERENCE_ROWS, MOST_SLOWDOWN = ("minilm-128", "minilm-16", "resnet-50"), 1.15


def on_confluir(model):
    return torch.compile(model, backend="confluir", options={"fallback": False}, fullgraph=True, dynamic=False)


def error_of(actual, expected):
    """As a share of the largest expected value."""
    pairs = list(zip(actual, expected, strict=True))
    return max((a - b).abs().max().item() for a, b in pairs) / max(b.abs().max().item() for b in expected)


class Trainer:
    def __init__(self, model, compile_, inputs):
        self.model, self.inputs = copy.deepcopy(model), inputs
        self.run, self.optimizer = compile_(self.model), torch.optim.AdamW(self.model.parameters(), 1e-5, fused=True)

    def gradients(self):
        self.optimizer.zero_grad()
        self.run(**self.inputs).loss.backward()
        return [parameter.grad for parameter in self.model.parameters()]

    def step(self):
        self.gradients()
        self.optimizer.step()


def training(dropout):
    """Seconds a step for eager, Inductor and Confluir; and our error, where no dropout stands in the way of that."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        ROWS["minilm-128"].checkpoint,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
        problem_type="single_label_classification",
    ).train()
    tokens = torch.randint(1000, 20000, (BATCH, TOKENS))
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": torch.arange(BATCH) % 2}
    compilers = lambda model: model, lambda model: torch.compile(model, fullgraph=True, dynamic=False), on_confluir
    trainers = [Trainer(model, compile_, inputs) for compile_ in compilers]
    error = None if dropout else error_of(trainers[-1].gradients(), trainers[0].gradients())
    return *median_seconds([trainer.step for trainer in trainers], rounds=4, seconds=0), error


@torch.no_grad()
def inference(row):
    """Seconds a call for `confluir.compile`, for that behind Dynamo's guards, and for `torch.compile`; its error."""
    module, args = models.load(row)
    direct, through_torch = partial(confluir.compile(module, args, threads=THREADS), *args), on_confluir(module)
    guarded = torch.compile(module, backend=lambda *_: lambda *_: direct(), fullgraph=True, dynamic=False)
    error = error_of(through_torch(*args), module(*args))
    return *median_seconds([direct, partial(guarded, *args), partial(through_torch, *args)]), error


def report_training(dropouts):
    rows, goals = [], []
    for dropout in dropouts:
        eager, inductor, ours, error = training(dropout)
        rows.append([str(dropout), *(f"{1e3 * x:.0f}" for x in (eager, inductor, ours)), f"{inductor / ours:.2f}x"])
        goals.append(Goal(f"With dropout {dropout}, a step is as fast as Inductor's", rows[-1][-1], ours <= inductor))
        if error is not None:
            goals.append(Goal(f"Gradients match eager within {TOLERANCE:g}", f"{error:.0e}", error <= TOLERANCE))
    header = ["Dropout", "Eager", "Inductor", "Confluir", "Speed over Inductor"]
    print_table(f"MiniLM-L6, a step of AdamW on {BATCH}x{TOKENS} tokens, ms", header, rows)
    return goals


def report_inference():
    rows, goals = [], []
    for row in map(ROWS.get, INFERENCE_ROWS):
        direct, guarded, through_torch, error = inference(row)
        rows.append([row.title, f"{1e3 * direct:.2f}", f"{guarded / direct:.2f}x", f"{through_torch / direct:.2f}x"])
        is_met = through_torch <= MOST_SLOWDOWN * direct and error <= TOLERANCE
        text = f"{row.title} matches eager, in at most {MOST_SLOWDOWN}x the time of confluir.compile"
        goals.append(Goal(text, f"{rows[-1][-1]}, error {error:.0e}", is_met))
    print_table(
        "Inference", ["Model", "confluir.compile, ms", "Time behind Dynamo alone", "Time in torch.compile"], rows
    )
    return goals


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=["training", "inference"])
    parser.add_argument("--dropout", type=float, nargs="+", default=[0.0, 0.1], help="the model's own is 0.1")
    options = parser.parse_args()
    keep_to_cores(THREADS)
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    goals = report_inference() if options.only != "training" else []
    goals += report_training(options.dropout) if options.only != "inference" else []
    return conclude(goals)


if __name__ == "__main__":
    sys.exit(main())
