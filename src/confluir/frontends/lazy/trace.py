"""The ops that have been recorded and not yet run, as a function from the tensors that they read to values."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import traceback
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves

from confluir.frontends.lazy.calls import CallForm
from confluir.frontends.lazy.views import View
from confluir.frontends.torch.decompositions.table import below_autograd

Value = tuple[int, int]  # the number of a step, and of one of its results


class TraceStep(NamedTuple):
    """`action` is a form; or a function with the arguments that precede the operands; or, for an input, its view."""

    action: CallForm | tuple[Any, ...] | View
    operands: tuple[Value, ...] = ()


@dataclass(frozen=True)
class Function:
    """The steps that some results need. It holds no data, so two that are equal can share their code."""

    steps: tuple[tuple[int, TraceStep], ...]
    results: tuple[Value, ...]

    @property
    def inputs(self) -> list[int]:
        return [number for number, step in self.steps if isinstance(step.action, View)]

    def run(
        self,
        inputs: Sequence[torch.Tensor],
        numbers_of: Callable[[int], Sequence[Any]],
        lines: Sequence[str | None] | None = None,
        failures: list[Exception] | None = None,
    ) -> list[Any]:
        """Given a list for `failures`, it carries on past them, with None for each value that they spoil."""
        values: dict[int, Sequence[Any]] = dict(zip(self.inputs, ([tensor] for tensor in inputs), strict=True))
        for number, (action, operands) in self.steps:
            if number in values or any(step not in values for step, _ in operands):
                continue
            if lines and (line := lines[number]):
                file, _, row = line.rpartition(":")
                traceback.set_stack_trace([f'File "{file}", line {row}, in forward\n'])
            try:
                values[number] = _results(action, [values[step][n] for step, n in operands], numbers_of(number))
            except Exception as error:
                if failures is None:
                    raise
                failures.append(error)
        return [values[step][n] if step in values else None for step, n in self.results]


class Trace:
    def __init__(self) -> None:
        self.steps: list[TraceStep] = []
        self.numbers: list[Sequence[float]] = []  # for each step
        self.lines: list[str | None] = []
        self.has_items = False  # whether a step takes a number out of a tensor
        self.sources: dict[int, tuple[torch.UntypedStorage, View]] = {}  # where each input is

    def add(self, step: TraceStep, numbers: Sequence[float] = (), line: str | None = None) -> Value:
        self.steps.append(step)
        self.numbers.append(numbers)
        self.lines.append(line)
        return len(self.steps) - 1, 0

    def add_input(self, storage: torch.UntypedStorage, view: View) -> Value:
        self.sources[len(self.steps)] = storage, view
        return self.add(TraceStep(view.moved(-view.offset)))

    def function(self, results: Sequence[Value], also: Collection[int] = ()) -> Function:
        needed = {*also, *(step for step, _ in results)}
        for number in reversed(range(len(self.steps))):
            if number in needed:
                needed.update(step for step, _ in self.steps[number].operands)
        return Function(tuple((number, self.steps[number]) for number in sorted(needed)), tuple(results))

    def arguments(self, function: Function) -> list[torch.Tensor]:
        return [view.onto(storage) for storage, view in map(self.sources.__getitem__, function.inputs)]

    def to_graph(self, function: Function, lifted: Sequence[tuple[int, int]] = ()) -> torch.fx.GraphModule:
        """A functional graph of the ops that we can lower.

        The numbers at the places `lifted` come from two further inputs, one with the floats and one with the ints.
        """
        is_float = [isinstance(self.numbers[step][n], float) for step, n in lifted]
        positions = {
            place: (kind, is_float[:n].count(kind))
            for n, (place, kind) in enumerate(zip(lifted, is_float, strict=True))
        }

        def run(*tensors: torch.Tensor) -> list[Any]:
            def numbers_of(step: int) -> list[Any]:
                places = [positions.get((step, n)) for n in range(len(self.numbers[step]))]
                pairs = zip(places, self.numbers[step], strict=True)
                return [tensors[-1 - place[0]][place[1]].item() if place else number for place, number in pairs]

            return function.run(tensors[: len(function.inputs)], numbers_of, self.lines)

        with FakeTensorMode(shape_env=ShapeEnv() if lifted or self.has_items else None, allow_non_fake_inputs=True):
            fakes = list(self._blanks(function))
            if lifted:
                fakes += [
                    torch.empty(is_float.count(kind), dtype=dtype, device="cpu") for kind, dtype in _NUMBER_DTYPES
                ]
            with traceback.preserve_node_meta(), torch.no_grad():
                module = make_fx(torch.func.functionalize(run), below_autograd())(*fakes)
        module.graph.eliminate_dead_code()
        return module

    def lifted_arguments(self, lifted: Sequence[tuple[int, int]]) -> list[torch.Tensor]:
        numbers = [self.numbers[step][n] for step, n in lifted]
        chosen = [([x for x in numbers if isinstance(x, float) == kind], dtype) for kind, dtype in _NUMBER_DTYPES]
        return [torch.tensor(values, dtype=dtype, device="cpu") for values, dtype in chosen if lifted]

    def _blanks(self, function: Function) -> Iterator[torch.Tensor]:
        for _, view in map(self.sources.__getitem__, function.inputs):
            yield torch.empty_strided(view.shape, view.strides, dtype=view.dtype, device="cpu")


_NUMBER_DTYPES = ((True, torch.float64), (False, torch.int64))


def _results(action: Any, operands: list[torch.Tensor], numbers: Sequence[Any]) -> list[Any]:
    """For a form, the new value of each tensor that it updates, and then what it returns."""
    if not isinstance(action, CallForm):
        function, *arguments = action
        return [function(*arguments, *operands)]
    for position in action.written:
        operands[position] = operands[position].clone()
    returned = tree_leaves(action.apply(operands, numbers))
    return [*(operands[position] for position in action.written), *returned]
