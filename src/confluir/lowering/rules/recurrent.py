"""RNN, GRU and LSTM layers. The inputs of all steps are projected in one matrix product."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from confluir.errors import UnsupportedError
from confluir.formula import Size, estimate
from confluir.ir import ops, scans
from confluir.ir.builder import active_builder
from confluir.ir.tensor import Tensor, emit
from confluir.lowering.registry import rule
from confluir.lowering.rules.quantized import rounded_to_levels

Cell = Callable[[Size, Sequence[Tensor]], list[Tensor]]  # from the number of a step and the states before it

# Unrolled steps fuse with each other, but each adds to the time to compile.
_MAX_UNROLLED_STEPS = 4
# Two larger matrices would push each other out of the cache, and their steps are long enough as they are.
_MAX_PAIRED_WEIGHTS = 1 << 19


def _lstm(given: Tensor, recalled: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
    admit, keep, candidate, reveal = ops.equal_parts(given + recalled, 4)
    memory = keep.sigmoid() * states[1] + admit.sigmoid() * candidate.tanh()
    return [reveal.sigmoid() * memory.tanh(), memory]


def _gru(given: Tensor, recalled: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
    (*new_gates, new), (*old_gates, old) = ops.equal_parts(given, 3), ops.equal_parts(recalled, 3)
    reset, keep = ((a + b).sigmoid() for a, b in zip(new_gates, old_gates, strict=True))
    candidate = (new + reset * old).tanh()
    return [(states[0] - candidate) * keep + candidate]


_UPDATES: dict[str, Callable[[Tensor, Tensor, Sequence[Tensor]], list[Tensor]]] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda given, recalled, _: [(given + recalled).tanh()],
    "rnn_relu": lambda given, recalled, _: [(given + recalled).relu()],
}


def _row(x: Tensor, position: int) -> Tensor:
    return emit("select.int", x, 0, position)


def _stack(rows: Sequence[Tensor], dim: int = 0) -> Tensor:
    return ops.cat([row.unsqueeze(dim) for row in rows], dim)


def _is_loop(steps: Size) -> bool:
    return not isinstance(steps, int) or (steps > _MAX_UNROLLED_STEPS and active_builder.get().builtin)


def _scan(cell: Cell, steps: Size, states: Sequence[Tensor]) -> list[Tensor]:
    if _is_loop(steps):

        def advance(position: Size, carried: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            following = cell(position, carried)
            return following, following[:1]

        finals, stacks = scans.scan(steps, advance, states)
        return stacks + finals
    history = []
    for step in range(steps):
        states = cell(step, states)
        history.append(states[0])
    return [_stack(history), *states]


class _Direction(NamedTuple):
    """What a layer needs to go one way. For two ways at once, each tensor has a dimension for them, after the steps."""

    x: Tensor
    mask: Tensor | None
    states: Sequence[Tensor]
    weights: Sequence[Tensor]


def _run(kind: str, has_biases: bool, highest_level: int, direction: _Direction) -> list[Tensor]:
    """The hidden states of all steps, then the last of each state."""
    x, mask, initial, weights = direction
    input_weight, state_weight, *rest = map(ops.widen, weights)
    input_bias, state_bias, *projections = rest if has_biases else [None, None, *rest]

    def linear(values: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
        sums = (rounded_to_levels(values, highest_level) if highest_level else values) @ weight.transpose(-2, -1)
        return sums if bias is None else sums + bias.unsqueeze(-2)

    inputs = linear(x, input_weight, input_bias)

    def cell(step: Size, states: Sequence[Tensor]) -> list[Tensor]:
        hidden, *others = _UPDATES[kind](scans.row(inputs, step), linear(states[0], state_weight, state_bias), states)
        following = [linear(hidden, *projections) if projections else hidden, *others]
        if mask is None:
            return following
        return [new.where(scans.row(mask, step).unsqueeze(-1), old) for new, old in zip(following, states, strict=True)]

    return _scan(cell, x.shape[0], initial)


def _in_one_loop(run: Callable[[_Direction], list[Tensor]], directions: Sequence[_Direction]) -> list[list[Tensor]]:
    """That halves the times that the threads meet, and each reads the weights of one direction only."""
    xs, masks, states, weights = zip(*directions, strict=True)
    initial, paired = ([_stack(pair) for pair in zip(*each, strict=True)] for each in (states, weights))
    output, *finals = run(_Direction(_stack(xs, 1), None if masks[0] is None else _stack(masks, 1), initial, paired))
    return [[emit("select.int", output, 1, way), *(_row(final, way) for final in finals)] for way in range(len(xs))]


@rule("confluir.recurrent_layers")
def recurrent_layers(
    kind: str,
    x: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
    highest_level: int = 0,
    mask: Tensor | None = None,
) -> Any:
    if training and dropout and layers > 1:
        raise UnsupportedError("dropout is active; call model.eval() first")
    if not isinstance(x.shape[batch_first], int) and not active_builder.get().builtin:
        return NotImplemented  # other compilers know the op better than they would its loop
    directions = 1 + bidirectional
    count = len(weights) // (layers * directions)
    sequence, finals = ops.widen(x).transpose(0, int(batch_first)), []
    run = partial(_run, kind, has_biases, highest_level)
    is_small = estimate(weights[1].numel) <= _MAX_PAIRED_WEIGHTS
    is_paired = bidirectional and is_small and _is_loop(sequence.shape[0]) and not highest_level
    for layer in range(layers):
        ways = []
        for direction in range(directions):
            number, flipped = layer * directions + direction, [0] * direction
            initial = [ops.widen(_row(state, number)) for state in states]
            steps, true_steps = emit("flip", sequence, flipped), None if mask is None else emit("flip", mask, flipped)
            ways.append(_Direction(steps, true_steps, initial, weights[number * count : (number + 1) * count]))
        outcomes = _in_one_loop(run, ways) if is_paired else list(map(run, ways))
        sequence = ops.cat([emit("flip", outcome[0], [0] * way) for way, outcome in enumerate(outcomes)], 2)
        finals += [outcome[1:] for outcome in outcomes]
    results = [sequence.transpose(0, int(batch_first)), *map(_stack, zip(*finals, strict=True))]
    return [result.to(x.dtype) for result in results]


def _from_aten(kind: str, x: Tensor, states: Any, *settings: Any) -> Any:
    return recurrent_layers(kind, x, states if kind == "lstm" else [states], *settings)


for _kind in _UPDATES:
    rule(f"aten.{_kind}.input")(partial(_from_aten, _kind))
