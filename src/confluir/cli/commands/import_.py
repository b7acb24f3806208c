"""Print a program as MLIR, or save it with its weights."""

import argparse
from pathlib import Path

import confluir
from confluir.cli.job import prepare_job
from confluir.cli.options import add_source_arguments

# Spelled out here because the list of pipelines cannot be imported without MLIR.
OUTPUT_TYPES = ("raw", "torch", "linalg-on-tensors", "tosa", "stablehlo")
TORCHSCRIPT_STAGES = ("globalized", "reduced-op-variants", "value-semantics", "refined-types")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument(
        "-t",
        "--output-type",
        choices=OUTPUT_TYPES + TORCHSCRIPT_STAGES,
        help="how far to lower (default: torch, or the dialect of a file that is already lower);"
        " the last four are stages of TorchScript, which can only be printed",
    )
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="save with the weights: bytecode if it ends in .mlirbc"
    )


def execute(options: argparse.Namespace) -> None:
    program = prepare_job(options, options.output).program
    assert isinstance(program, confluir.Program)
    output_type = options.output_type or program._captured.dialect
    if options.output:
        program.save(options.output, output_type)
    else:
        print(program.mlir(output_type).rstrip("\n"))
