"""What one run of a source computed, in a form that is the same whatever the order of its steps."""

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from confluir.frontends.edits import Outputs
from confluir.runtime.tree import Path, Tree

RESULT: Path = ("-> result",)  # no argument has this name

_MODULUS = 1 << 128
_ADDRESS = re.compile(r" at 0x[0-9a-f]+|#\d+")  # or a serial number


class Value(NamedTuple):
    """The result of the step with this number."""

    step: int


class Step(NamedTuple):
    """Its operands are values and constants. If it `commutes`, their order and grouping make no difference."""

    operation: str
    operands: tuple[Any, ...]
    commutes: bool = False


class Dataflow:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.effects: list[Value] = []  # the steps whose order counts
        self.updates: dict[int | str, Value] = {}  # the last value of inputs, by position, and of state, by name
        self.results: list[Value] = []  # for each leaf of `outputs`
        self.conditions: list[Any] = []  # what the source's own code assumed of the dynamic sizes
        self.kept: dict[str, Value] = {}  # the tensors that it left in new attributes of its modules
        self.changes_attributes = False
        self.outputs = Outputs(Tree("tuple"), (), ())

    def add(self, operation: str, *operands: Any, commutes: bool = False) -> Value:
        self.steps.append(Step(operation, operands, commutes))
        return Value(len(self.steps) - 1)

    def sources(self, values: Iterable[Value]) -> set[Any]:
        """What they are computed from: inputs by position, stored tensors by name, and any others by their spelling."""
        needed = {value.step for value in values}
        for number in reversed(range(len(self.steps))):
            if number in needed:
                needed.update(x.step for x in self.steps[number].operands if isinstance(x, Value))
        return {self.steps[n].operands[0] for n in needed if self.steps[n].operation in ("input", "outside")}

    @property
    def all_sources(self) -> set[Any]:
        return self.sources([*self.results, *self.updates.values(), *self.effects])

    def speller(self, same_inputs: Mapping[int, int]) -> Callable[[Any], str]:
        """Spells the constants of this run and of others, given the input that takes the place of each of some."""
        return repr

    def known_conditions(self) -> list[Any]:
        """All that each call is checked for."""
        return self.conditions


class Summary(NamedTuple):
    digest: int
    without_addresses: int  # of the objects that are only known by their identity


@dataclass
class Outcome:
    """What a caller can see of a run. Two runs that have the same compute the same, up to the rounding of sums."""

    values: dict[Any, Summary] = field(default_factory=dict)
    key_orders: dict[tuple[Path, Path], tuple[Any, ...]] = field(default_factory=dict)  # by root, and path from there

    def surely_differs(self, other: "Outcome") -> bool:
        """An object that the source makes anew has another address each time, though it may mean the same."""
        own, others = ({key: x.without_addresses for key, x in each.values.items()} for each in (self, other))
        return own != others or self.key_orders != other.key_orders


def outcome_of(
    flow: Dataflow, spell: Callable[[Any], str], same_inputs: Mapping[int, int], same_parts: Mapping[Path, Path]
) -> Outcome:
    summaries = _Summaries(spell)
    for step in flow.steps:
        is_replaced = step.operation == "input" and step.operands[0] in same_inputs
        summaries.add(Step("input", (same_inputs[step.operands[0]],)) if is_replaced else step)

    outcome = Outcome({("update", key): summaries.of(value) for key, value in flow.updates.items()})
    outcome.values["effects"] = summaries.of(*flow.effects)
    leaves = iter(flow.results)
    for root, whole in [(RESULT, flow.outputs.results), *flow.outputs.edits]:
        for path, tree in whole.walk(()):
            if tree.kind == "dict":
                outcome.key_orders[root, path] = tree.keys
            if tree.kind == "leaf":
                contents: Any = next(leaves)
            elif tree.kind in ("tuple", "list"):
                contents = "a sequence" if tree.adapter is None else "a sequence of another class"
            else:
                contents = same_parts.get(tree.value, tree.value) if tree.kind == "reference" else tree.value
            outcome.values[root, path] = summaries.of(tree.kind.replace("tuple", "list"), contents)
    return outcome


class _Summaries:
    """One for each step, which follows from what the step does and from those of its operands."""

    def __init__(self, spell: Callable[[Any], str]) -> None:
        self._spell = spell
        self._steps: list[tuple[Step, Summary]] = []

    def add(self, step: Step) -> None:
        if not step.commutes:
            summary = self.of(step.operation, *step.operands)
        else:
            # Adding up the digests of the terms disregards their order and their grouping.
            terms = [self._term(step.operation, operand) for operand in step.operands]
            summary = Summary(*(sum(digests) % _MODULUS for digests in zip(*terms, strict=True)))
        self._steps.append((step, summary))

    def of(self, *operands: Any) -> Summary:
        parts = [self._steps[x.step][1] if isinstance(x, Value) else (self._spell(x),) * 2 for x in operands]
        exact, loose = ("\0".join(str(part[side]) for part in parts) for side in (0, 1))
        return Summary(_digest(exact), _digest(_ADDRESS.sub("", loose)))

    def _term(self, operation: str, operand: Any) -> Summary:
        if isinstance(operand, Value):
            step, summary = self._steps[operand.step]
            if step.commutes and step.operation == operation:
                return summary
        return self.of(operation, operand)


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=16).digest())
