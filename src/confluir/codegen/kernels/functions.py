"""Each kernel as a function, `kernel(frame, task, scratch)`."""

from collections.abc import Iterator, Sequence
from typing import Any

from confluir.codegen.isa import Isa
from confluir.codegen.kernels.calls import Callees
from confluir.codegen.kernels.families import FAMILIES
from confluir.codegen.kernels.family import Family, Task, Tiling
from confluir.codegen.kernels.steps import Nesting, Step
from confluir.codegen.llvm.builder import Code, Pointer, Value
from confluir.codegen.llvm.evaluator import Evaluator
from confluir.codegen.llvm.frame import Frame
from confluir.formula import Symbol
from confluir.runtime.abi import Check


def family_of(step: Step) -> Family[Any, Any, Tiling]:
    return next(family for family in FAMILIES if isinstance(step.kernel, family.kernel))


def tile(step: Step, isa: Isa) -> Tiling:
    return family_of(step).tile(step.kernel, isa)


def emit_kernel(
    code: Code, name: str, step: Step, tiles: Tiling, callees: Callees, symbols: Sequence[Symbol], checks: list[Check]
) -> None:
    emit = family_of(step).emit
    assert emit is not None
    with code.function(name, [Pointer, Value, Pointer]) as (words, task, scratch):
        scope = Evaluator(Frame.of_kernel(code, words, len(step.buffers), step.sizes, symbols, checks))
        emit(scope, step.kernel, tiles, Task(task, scratch, callees))


def launched(steps: Sequence[Step]) -> Iterator[Step]:
    """The steps whose tasks are handed to all threads."""
    for step in steps:
        if isinstance(step.kernel, Nesting) and step.kernel.uses_all_threads:
            yield from launched(step.kernel.steps)
        elif step.is_call:
            yield step
