"""How long a compile takes, with an empty cache and again in a new process. Exits with 1 on a miss."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil

import confluir
from benchmarks.goals import Goal
from benchmarks.markdown import conclude, print_table
from benchmarks.rows import ALL_ROWS, ROWS

MOST_SHARE_OF_BASELINE, MOST_COLD_SECONDS, MOST_REPEATED_SECONDS = 0.5, 20, 3
DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
BY_NAME = {"smollm2": None, "smollm2-int8": "int8", "smollm2-int4": "int4"}
FILE, DETR = "minilm.pt2", "detr"
LOADING = "smollm2-loading"  # by Transformers alone, which is part of every compile by name
CASES = [*ROWS, DETR, *BY_NAME, LOADING, FILE]


def detr():
    """Seeded, with Transformers' own ResNet-50 as its backbone."""
    import torch
    import transformers

    from benchmarks.models import TensorsOnly

    config = transformers.DetrConfig(backbone_config=transformers.ResNetConfig(out_features=["stage4"]))
    model = TensorsOnly(transformers.DetrForObjectDetection(config), ["pixel_values"], {})
    return model.eval(), (torch.randn(1, 3, 480, 640),)


def compile_call(case, folder):
    """What comes before it is not timed: importing torch and Transformers, and making a module."""
    if case == FILE:
        return partial(confluir.compile, folder / FILE)
    import torch

    from benchmarks import models

    if case in BY_NAME:
        return lambda: confluir.hf.compile(DECODER, precision=BY_NAME[case])
    if case == LOADING:
        import transformers

        return lambda: transformers.AutoModelForCausalLM.from_pretrained(DECODER)
    if case == "export":
        return lambda: torch.export.save(torch.export.export(*models.load(ROWS["minilm-128"])), folder / FILE)
    module, args = detr() if case == DETR else models.load(ALL_ROWS[case])
    shapes = None if case == DETR else models.dynamic_shapes(ALL_ROWS[case].dynamic, args)
    return lambda: confluir.compile(module, args, dynamic_shapes=shapes)


def processor_seconds():
    family = [process := psutil.Process(), *process.children()]
    return sum(sum(member.cpu_times()[:2]) for member in family)


def time_here(case, folder):
    os.environ["CONFLUIR_CACHE_SIZE"] = "1G"  # importing `benchmarks` has turned it off
    call = compile_call(case, folder)
    start, used = time.perf_counter(), processor_seconds()
    call()
    print(time.perf_counter() - start, processor_seconds() - used)


def time_in_new_process(case, folder, baseline=None):
    """The seconds on the clock, and those of the processors."""
    print(f"{case}: compiling", file=sys.stderr, flush=True)
    cache = folder / f"cache of {case}{' before' * bool(baseline)}"
    settings = {"CONFLUIR_CACHE_DIR": str(cache)}
    checkout = (baseline or Path(__file__).parents[1]).absolute()
    settings["PYTHONPATH"] = f"{checkout / 'src'}{os.pathsep}{checkout}"
    command = [sys.executable, "-P", __file__, "--here", case, str(folder)]
    output = subprocess.run(command, env=os.environ | settings, check=True, stdout=subprocess.PIPE, text=True).stdout
    return tuple(map(float, output.split()[-2:]))


def goals_of(case, cold, repeated, baseline):
    if baseline:
        share = cold[0] / baseline[0]
        text = f"{case}: at most {MOST_SHARE_OF_BASELINE:.0%} of the baseline's time"
        yield Goal(text, f"{share:.0%}", share <= MOST_SHARE_OF_BASELINE)
    if case == DETR or case in BY_NAME:
        yield Goal(f"{case}: under {MOST_COLD_SECONDS} s", f"{cold[0]:.1f} s", cold[0] < MOST_COLD_SECONDS)
    if repeated:
        text = f"{case}: again in under {MOST_REPEATED_SECONDS} s"
        yield Goal(text, f"{repeated[0]:.1f} s", repeated[0] < MOST_REPEATED_SECONDS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=dict.fromkeys([*CASES, *ALL_ROWS]), default=CASES)
    parser.add_argument("--baseline", type=Path, help="a checkout of version 0.1.0, to compare the rows with")
    parser.add_argument("--here", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        return time_here(options.here[0], Path(options.here[1]))
    rows, goals = [], []
    with tempfile.TemporaryDirectory() as name:
        measure = partial(time_in_new_process, folder=Path(name))
        for case in options.cases:
            if case == FILE:
                measure("export")
            cold = measure(case)
            repeated = measure(case) if case == FILE or case in BY_NAME else None
            baseline = measure(case, baseline=options.baseline) if options.baseline and case in ALL_ROWS else None
            rows.append([case, *("{:.1f} ({:.1f})".format(*x) if x else "" for x in (cold, repeated, baseline))])
            goals += goals_of(case, cold, repeated, baseline)
    print_table("Seconds to compile (and of processor time)", ["Model", "Cold", "Repeated", "Baseline"], rows)
    return conclude(goals)


if __name__ == "__main__":
    sys.exit(main())
