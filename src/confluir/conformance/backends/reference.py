"""Plain loops over the same linalg, by upstream's bufferization: slow, and with little in it to go wrong."""

from pathlib import Path

import confluir
from confluir.conformance.backends.cpu import ir, load, run, to_bytes

__all__ = ["compile", "ir", "load", "name", "run"]

name = "confluir-reference"


def compile(module: Path, ir: str) -> bytes:
    from confluir.api.building import build
    from confluir.codegen.isa import target_named

    return to_bytes(build(confluir.capture(module)._captured, target_named(None), threads=1, plain_loops=True))
