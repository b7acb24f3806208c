"""Compile a program to one .cfl file, which runs without PyTorch or MLIR."""

import argparse
from pathlib import Path

from confluir.cli.job import prepare_job
from confluir.cli.options import add_code_arguments, add_source_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    add_code_arguments(parser)
    parser.set_defaults(threads=None)
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: the source's name, with .cfl")
    parser.add_argument("--report", action="store_true", help="list the kernels, and the memory that they need")


def execute(options: argparse.Namespace) -> None:
    path = options.output or _named_after(options.source)
    executable = prepare_job(options, path).executable(options)
    executable.save(path)
    if options.report:
        print(executable.report, end="\n\n")
    print(f"{path}: {path.stat().st_size:,} bytes")


def _named_after(source: str) -> Path:
    """In the current folder."""
    name = Path(source).stem if Path(source).is_file() else source.rpartition(":")[2]
    return Path(f"{Path(name).name}.cfl")
