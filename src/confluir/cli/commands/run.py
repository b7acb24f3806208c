"""Compile a program, call it once, and show or save its outputs."""

import argparse
from pathlib import Path

from confluir.cli import array_files, outputs
from confluir.cli.job import prepare_job
from confluir.cli.options import add_machine_arguments, add_source_arguments
from confluir.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    add_machine_arguments(parser)
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="save the outputs to a .npz file, or the only one to a .npy"
    )
    parser.add_argument("--report", action="store_true", help="list the kernels, and the memory that they need")


def execute(options: argparse.Namespace) -> None:
    if options.output and options.output.suffix.lower() not in array_files.SUFFIXES:
        raise InputError(f"--output: expected a .npz or .npy file, got {options.output}")
    job = prepare_job(options, options.output, may_be_compiled=True)
    args, kwargs = job.arguments()
    executable = job.executable(options)
    arrays = job.named_outputs(executable(*args, **kwargs))
    # Saving comes first, so that a closed pipe cannot prevent it.
    if options.output:
        array_files.write_outputs(options.output, arrays)
    if options.report:
        print(executable.report, end="\n\n")
    for name, array in arrays.items():
        print(f"{name}: {outputs.summary(array)}")
