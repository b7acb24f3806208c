"""Runs a source again, and tells whether it computed the same as in the trace."""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from confluir.errors import Error, UnsupportedError
from confluir.frontends.call import ExampleCall, Variation
from confluir.frontends.probing.chance import clocks_moved_on
from confluir.frontends.probing.dataflow import Dataflow, Outcome, outcome_of
from confluir.runtime.tree import Parts, Path, in_order_of

# The steps that all the runs of one question may take together, so that a small program gets more runs.
_STEP_BUDGET = 3000
MIN_RUNS, _MAX_RUNS = 4, 48

_CHANGES = (
    "the source computes something else each time that it runs on the same arguments, as it would if it drew random"
    " numbers in Python, read the clock, or kept a count or a flag. Compiled code would keep one such value for ever;"
    " pass it as a tensor among the arguments, or keep it in a buffer"
)


class Verdict(enum.Enum):
    SAME = enum.auto()
    DIFFERS = enum.auto()
    FAILS = enum.auto()


@dataclass
class Rehearsals:
    call: ExampleCall
    reference: Dataflow
    rehearse: Callable[[ExampleCall], Dataflow]
    # The mappings among the arguments whose order a mapping among the outputs was seen to take.
    followed: dict[tuple[Path, Path], set[Path]] = field(default_factory=dict)
    count: int = 0
    _is_repeatable: bool = False

    @property
    def affordable_runs(self) -> int:
        return min(max(_STEP_BUDGET // max(len(self.reference.steps), 1), MIN_RUNS), _MAX_RUNS)

    def judge(self, variation: Variation) -> Verdict:
        run = self._run(variation)
        if run is not None and self._agrees(run, variation):
            return Verdict.SAME
        if not self._is_repeatable:  # the variation may not be what made the difference
            self.require_repeatable(1)
            if run is not None and self._agrees(run, variation):
                return Verdict.SAME
        return Verdict.FAILS if run is None else Verdict.DIFFERS

    def require_repeatable(self, runs: int) -> None:
        """A source may fill a cache in its first run. From then on, it has to do the same each time."""
        self._is_repeatable = True
        for _ in range(runs):
            if (run := self._run(Variation())) is None:
                return
            if not self._agrees(run, Variation()):
                self.reference = run
                break
        else:
            return
        expected = self.outcome(self.reference)
        for _ in range(self.affordable_runs):
            if (run := self._run(Variation())) is not None and expected.surely_differs(self.outcome(run)):
                raise UnsupportedError(_CHANGES)

    def require_no_memory(self) -> None:
        """For a source that has changed Python's objects. Later calls must not compute something else for that."""
        first = self.reference
        second, third = (self._run(Variation(earlier_calls=count)) for count in (1, 2))
        if second is None or third is None:
            return
        for run in (second, third):  # they replace the attributes that the first call adds
            run.updates = {key: value for key, value in run.updates.items() if key not in first.kept}
        left_behind = second.all_sources - first.all_sources
        for name in left_behind & first.kept.keys():
            if any(isinstance(source, int) for source in first.sources([first.kept[name]])):
                advice = "make it a buffer of fixed shape, with register_buffer, or an argument"
                raise UnsupportedError(
                    f"the attribute {name!r} keeps a tensor for the next call, so it is state; {advice}"
                )
        # A tensor that the first call computes, and the next finds in a cache, makes their steps differ.
        alike = [second] if left_behind else [first, second]
        if any(self.outcome(third).surely_differs(self.outcome(run)) for run in alike):
            raise UnsupportedError(_CHANGES)

    def outcome(self, run: Dataflow) -> Outcome:
        return outcome_of(run, self.reference.speller({}), {}, {})

    def _run(self, variation: Variation) -> Dataflow | None:
        self.count += 1
        try:
            with clocks_moved_on(self.count):
                return self.rehearse(self.call.varied(variation))
        except Error:
            return None

    def _agrees(self, run: Dataflow, variation: Variation) -> bool:
        same_inputs, same_parts = _replacements(self.call.varied(Variation(same=variation.same)))
        same_inputs |= {self.call.paths.index(path): name for path, name in variation.weights.items()}
        spell = self.reference.speller(same_inputs)
        expected, actual = (outcome_of(flow, spell, same_inputs, same_parts) for flow in (self.reference, run))
        known = {"True", *map(spell, self.reference.known_conditions())}
        if expected.values != actual.values or not known.issuperset(map(spell, run.conditions)):
            return False
        return self._orders_agree(expected, actual, variation.orders)

    def _orders_agree(self, expected: Outcome, actual: Outcome, orders: Mapping[Path, tuple[object, ...]]) -> bool:
        """An output may take the order of a reordered argument, which a call can then repeat."""
        followed, examples = {}, self.call.key_orders
        for place, keys in expected.key_orders.items():
            models = [
                path
                for path, order in orders.items()
                if in_order_of(keys, examples[path]) == keys != in_order_of(keys, order)
            ]
            if keys == actual.key_orders[place]:
                if not self.followed.get(place, set()).isdisjoint(models):  # it did so under another order
                    return False
                continue
            models = [path for path in models if in_order_of(keys, orders[path]) == actual.key_orders[place]]
            if place[0] in models and not place[1]:  # it is that argument, edited
                models = [place[0]]
            if len(models) != 1:
                return False
            followed[place] = models[0]
        for place, model in followed.items():
            self.followed.setdefault(place, set()).add(model)
        return True


def _replacements(call: ExampleCall) -> tuple[dict[int, Any], dict[Path, Path]]:
    """For each input and each part of the arguments that is the same object as an earlier one, the first such."""
    if not call.variation.same:
        return {}, {}
    positions = {path: position for position, path in enumerate(call.paths)}
    parts, firsts = Parts(call.trees, call.around([object() for _ in positions])), dict[int, Path]()
    constants = {path for path, tree in call.walk() if tree.kind == "constant"}
    earlier = {path: firsts.setdefault(id(part), path) for path, part in parts.items() if path not in constants}
    same_parts = {path: first for path, first in earlier.items() if first != path}
    return {positions[path]: positions[first] for path, first in same_parts.items() if path in positions}, same_parts
