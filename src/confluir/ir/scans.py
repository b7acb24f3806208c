"""Loops that walk along tensors, and stack what each step gives."""

from collections.abc import Callable, Sequence
from typing import Any

from confluir.errors import UnsupportedError
from confluir.formula import Size, symbols
from confluir.ir import control, ops
from confluir.ir.builder import active_builder
from confluir.ir.tensor import Tensor, emit

# Takes the step's number and what is carried; returns what to carry on, and the step's rows.
Step = Callable[[Size, list[Any]], tuple[Sequence[Any], Sequence[Tensor]]]


def row(x: Tensor, position: Size) -> Tensor:
    return x.narrow(0, position, 1).reshape(x.shape[1:])


def scan(count: Size, step: Step, initial: Sequence[Any]) -> tuple[list[Any], list[Tensor]]:
    """What is carried after `count` steps, and each kind of row stacked along a new first dimension."""
    outer = set(active_builder.get().size_sources)
    samples = control.rehearse(count, lambda position: step(position, list(initial))[1])
    if any(symbols(size) - outer for sample in samples for size in sample.shape):
        raise UnsupportedError("the steps of a loop give tensors of different shapes, which cannot be stacked")
    stacks = [ops.full([count, *sample.shape], 0, sample.dtype) for sample in samples]

    def body(position: Size, carried: list[Any]) -> list[Any]:
        following, rows = step(position, carried[: len(initial)])
        pairs = zip(carried[len(initial) :], rows, strict=True)
        return [*following, *(emit("slice_scatter", a, b.unsqueeze(0), 0, position, position + 1) for a, b in pairs)]

    results = control.repeat(count, body, [*initial, *stacks])
    return results[: len(initial)], results[len(initial) :]
