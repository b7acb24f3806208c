"""Write an HTML page that shows what the compiler made of a program."""

import argparse
import copy
from pathlib import Path

from confluir.cli.job import prepare_job
from confluir.cli.options import add_machine_arguments, add_source_arguments
from confluir.runtime.files import saving


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    add_machine_arguments(parser)
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("explain.html"), metavar="FILE", help="default: explain.html"
    )


def execute(options: argparse.Namespace) -> None:
    from confluir.explain import page, steps, timing

    with steps.recording() as recorded:
        job = prepare_job(options, options.output)
        executable = job.executable(options)
    # A program may update its inputs, and each call is to see the same ones.
    arguments = job.arguments()
    profile = timing.profile(executable, lambda: copy.deepcopy(arguments))
    with saving(options.output) as file:
        file.write(page.render(options.source, executable, recorded, profile).encode(errors="replace"))
    print(f"wrote {options.output}")
