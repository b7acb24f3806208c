"""If, Loop and Scan. They stay control flow where they can; otherwise what decides them is fixed, and they unfold."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from confluir import dtypes
from confluir.errors import CompileError, UnsupportedError
from confluir.formula import Formula, Size, estimate
from confluir.frontends.onnx import known
from confluir.frontends.onnx.builder import current_builder, tensor
from confluir.frontends.onnx.graphs import Subgraph
from confluir.frontends.onnx.registry import converts
from confluir.ir import control, ops, scans, shapes
from confluir.ir.tensor import Number, Tensor, as_tensor, emit

_MAX_UNROLLED_STEPS = 1024
_TRUE = np.array(True)


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    return [tensor(value) for value in values]


@converts("If")
def branch(condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Any, ...]:
    if (value := known.peek(condition)) is None:
        try:
            return tuple(control.cond(condition, lambda: _tensors(then_branch()), lambda: _tensors(else_branch())))
        except (
            UnsupportedError,
            CompileError,
        ) as error:  # the ranks differ, say, or one branch is not for these shapes
            value = _guarded_condition(condition, error)
    return tuple((then_branch if value.item() else else_branch)())


def _guarded_condition(condition: Tensor, reason: Exception) -> np.ndarray:
    """A test of sizes goes the way that it does in the example, or for large sizes; a guard holds calls to that."""
    (truth,) = known.entries(condition)
    if not isinstance(truth, Formula) or current_builder().is_in_region or known.depends_on_data(truth):
        return _value_or_raise(condition, reason)
    holds = estimate(truth) if known.in_example(truth) is None else known.in_example(truth)
    shapes.require(
        truth - 1 if holds else -truth, f"sizes for which an If takes its {'then' if holds else 'else'} branch"
    )
    return np.array(bool(holds))


def _value_or_raise(x: Tensor, reason: Exception) -> np.ndarray:
    try:
        return known.value(x)
    except UnsupportedError:
        raise reason from None


@converts("Loop", raw=True)
def loop(limit: Any = None, condition: Any = None, *initial: Any, body: Subgraph) -> tuple[Any, ...]:
    limit, condition = (None if x is None else tensor(x).reshape([]) for x in (limit, condition))
    if limit is None and condition is None:
        raise UnsupportedError("it has neither a trip count nor a condition, and so never ends")
    try:
        return tuple(_looped(limit, condition, _tensors(initial), body))
    except UnsupportedError as error:  # it carries a sequence, say, or a tensor that grows
        return tuple(_unrolled(limit, condition, list(initial), body, error))


def _looped(limit: Tensor | None, condition: Tensor | None, initial: list[Tensor], body: Subgraph) -> list[Tensor]:
    def step(position: Size | Number, carried: Sequence[Any]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        again, *results = _tensors(body(as_tensor(position, dtypes.int64), _TRUE, *carried))
        return again, results[: len(initial)], results[len(initial) :]

    def rehearsal(position: Size) -> list[Any]:
        again, _, rows = step(position, _without_values(initial))
        return [condition is None or np.all(known.peek(again)), bool(rows)]

    runs_to_limit, stacks_rows = control.rehearse(2, rehearsal)
    if runs_to_limit and limit is not None:
        if condition is not None and not np.all(known.peek(condition)):
            limit = limit.where(condition, 0)
        (count,) = known.sizes(ops.maximum(limit, 0))
    else:
        assert condition is not None
        count, finals = _while(limit, condition, initial, step)
        if not stacks_rows:
            return finals
        count = control.measure(count, 0)  # a first run finds how many rows a second one has to stack
    finals, stacks = scans.scan(count, lambda position, carried: step(position, carried)[1:], _without_values(initial))
    return finals + stacks


def _without_values(values: Sequence[Tensor]) -> list[Tensor]:
    """The same tensors, of which no value is known."""
    return [Tensor(x.value, x.shape, x.dtype) for x in values]


def _while(limit: Tensor | None, condition: Tensor, initial: list[Tensor], step: Any) -> tuple[Any, list[Tensor]]:
    """The number of steps, and what they leave."""

    def allowed(again: Tensor, position: Tensor) -> Tensor:
        return again.reshape([]) if limit is None else again.reshape([]) & (position < limit)

    def advance(position: Number, carried: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        again, following, _ = step(position, carried[1:])
        return allowed(again, position.tensor + 1), [position.tensor + 1, *following]

    zero = as_tensor(0, dtypes.int64)
    count, *finals = control.loop_while(allowed(condition, zero), advance, [zero, *initial])
    return count, finals


def _unrolled(
    limit: Tensor | None, condition: Tensor | None, carried: list[Any], body: Subgraph, reason: Exception
) -> list[Any]:
    count = None if limit is None else _value_or_raise(limit, reason).item()
    rows: list[list[Any]] = []
    while (count is None or len(rows) < count) and (condition is None or _value_or_raise(condition, reason).item()):
        if len(rows) == _MAX_UNROLLED_STEPS:
            raise UnsupportedError(f"{reason}, so it has to be unrolled, but takes over {_MAX_UNROLLED_STEPS} steps")
        again, *results = body(np.array(len(rows), np.int64), _TRUE, *carried)
        condition = None if condition is None else tensor(again)
        carried, own = results[: len(carried)], results[len(carried) :]
        rows.append(own)
    if not rows:
        samples = control.rehearse(
            1, lambda _: _tensors(body(np.array(0, np.int64), _TRUE, *carried)[1 + len(carried) :])
        )
        return carried + [ops.full([0, *sample.shape], 0, sample.dtype) for sample in samples]
    return carried + [ops.cat([tensor(row).unsqueeze(0) for row in column], 0) for column in zip(*rows, strict=True)]


@converts("Scan")
def scan(
    *inputs: Any,
    body: Subgraph,
    num_scan_inputs: int,
    version: int,
    directions: Sequence[int] = (),
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Tensor, ...]:
    def run(values: Sequence[Tensor]) -> list[Tensor]:
        states, walked = values[:-num_scan_inputs], list(values[-num_scan_inputs:])
        for n, x in enumerate(walked):
            axis = x.axis(_nth(scan_input_axes, n))
            front = x.permute([axis, *(dim for dim in range(x.rank) if dim != axis)])
            walked[n] = emit("flip", front, [0] * _nth(scan_input_directions or directions, n))

        def step(position: Size, carried: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            results = _tensors(body(*carried, *(scans.row(x, position) for x in walked)))
            return results[: len(states)], results[len(states) :]

        finals, stacks = scans.scan(
            reduce(shapes.same_size, [x.shape[0] for x in walked]), step, _without_values(states)
        )
        for n, stack in enumerate(stacks):
            order = list(range(1, stack.rank))
            order.insert(stack.axis(_nth(scan_output_axes, n)), 0)
            stacks[n] = emit("flip", stack, [0] * _nth(scan_output_directions, n)).permute(order)
        return finals + stacks

    if version > 8:
        return tuple(run(inputs))
    if inputs[0] is not None:
        raise UnsupportedError("sequence_lens is not supported")
    batch = inputs[1].shape[0]  # the first version scans each item of a batch
    return tuple(scans.scan(batch, lambda item, _: ([], run([scans.row(x, item) for x in inputs[1:]])), [])[1])


def _nth(values: Sequence[int], number: int) -> int:
    return values[number] if values else 0
