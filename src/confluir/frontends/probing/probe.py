"""What the frontends call: to learn the assumptions of one trace, and to get a trace that accepts its own example."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from confluir.errors import Error, InputError
from confluir.frontends.call import ExampleCall, Variation
from confluir.frontends.captured import Captured
from confluir.frontends.dynamic import Requests
from confluir.frontends.probing import chance, questions
from confluir.frontends.probing.dataflow import RESULT, Dataflow
from confluir.frontends.probing.reach import is_code_with, python_state, within_reach
from confluir.frontends.probing.rehearsals import MIN_RUNS, Rehearsals
from confluir.runtime.assumptions import Assumptions, Layout, Placement, dense_strides
from confluir.runtime.signature import Signature
from confluir.runtime.tree import Parts, Path, Tree


class Probe:
    """Made before the trace, to see whether that draws random numbers or changes Python's objects."""

    def __init__(
        self, source: Callable[..., Any], call: ExampleCall, requests: Requests, held: Mapping[str, Any] | None = None
    ) -> None:
        self._call, self._requests, self._held = call, requests, held or {}
        self._roots = source, call.arguments
        self._reachable = list(within_reach(*self._roots))
        self._state = python_state(self._reachable)
        self._generators = chance.state_of_generators(self._reachable)

    def reaches_code_with(self, name: str) -> bool:
        return any(is_code_with(value, [name]) for value in self._reachable)

    def signature(
        self, traced: Dataflow, rehearse: Callable[[ExampleCall], Dataflow], layouts: Sequence[Layout], framework: str
    ) -> Signature:
        """The part that concerns Python alone. Raises if the source does not do the same each time."""
        call = self._call
        rehearsals = Rehearsals(call, traced, rehearse)
        if traced.changes_attributes or self._state != python_state(within_reach(*self._roots)):
            rehearsals.require_no_memory()
        # A draw may only choose between branches. Runs with dynamic sizes are too slow for many on a mere suspicion.
        if self._generators != chance.state_of_generators(self._reachable):
            rehearsals.require_repeatable(rehearsals.affordable_runs)
        elif any(map(chance.may_draw_unseen, self._reachable)):
            rehearsals.require_repeatable(MIN_RUNS if any(self._requests) else rehearsals.affordable_runs)
        classes = questions.classes(rehearsals)
        orders, identities = questions.key_orders(rehearsals, classes), questions.identities(rehearsals, self._requests)
        assumptions = Assumptions(
            tuple(layouts), orders, identities, classes, questions.weights(rehearsals, self._held)
        )
        if not rehearsals.count:
            rehearsals.require_repeatable(1)
        return Signature(
            call.positional,
            call.trees,
            inputs=(),
            results=_following(traced.outputs.results, (RESULT, ()), rehearsals.followed),
            defaults=call.defaults,
            framework=framework,
            edits=tuple(
                (path, _following(tree, (path, ()), rehearsals.followed)) for path, tree in traced.outputs.edits
            ),
            assumptions=None if assumptions == Assumptions() else assumptions,
        )


def _following(tree: Tree, place: tuple[Path, Path], followed: Mapping[tuple[Path, Path], set[Path]]) -> Tree:
    root, path = place
    pairs = zip(tree.keys, tree.children, strict=True)
    children = tuple(_following(child, (root, (*path, key)), followed) for key, child in pairs)
    return replace(tree, children=children, ordered_like=tuple(sorted(followed.get(place, ()), key=repr)))


def capture_like_example(call: ExampleCall, capture: Callable[[ExampleCall], Captured]) -> Captured:
    """Takes the tensors to be row-major and distinct, unless that matters to the source and the example's are not."""
    parts = Parts(call.trees, call.arguments)
    try:
        captured = capture(call)
    except Error:
        for variation in _peculiarities(call, parts):
            with contextlib.suppress(Error):
                return capture(call.varied(variation))
        raise
    # If this fails, the program still serves the arguments that the first trace assumed, and says which those are.
    with contextlib.suppress(Error):
        while (closer := call.varied(_mending(captured.unit.signature, call, parts))).variation != call.variation:
            captured, call = capture(closer), closer
    return captured


def _peculiarities(call: ExampleCall, parts: Parts) -> Iterator[Variation]:
    """The source may insist on a layout, or on being given one tensor twice."""
    placements = {path: placement for path in call.paths if (placement := Placement.of(parts[path]))}
    unusual = {
        path: placement._replace(offset=0)
        for path, placement in placements.items()
        if not placement.is_spaced_by(dense_strides(placement.shape, range(len(placement.shape))))
    }
    if unusual:
        yield Variation(placements=unusual)
    firsts: dict[int, Path] = {}
    if same := {path: first for path in placements if (first := firsts.setdefault(id(parts[path]), path)) != path}:
        yield Variation(same=same)


def _mending(signature: Signature, call: ExampleCall, parts: Parts) -> Variation:
    """What has to change for the assumptions to hold of the example."""
    assumptions, edited = signature.assumptions or Assumptions(), dict(signature.edits)
    placements: dict[Path, Placement] = {}
    same: dict[Path, Path] = {}
    for layout in assumptions.layouts:
        if not _holds(layout, parts) and (placement := Placement.of(parts[layout.path])):
            needs_offset = any(each.path == layout.path and each.aspect == "offset" for each in assumptions.layouts)
            placements[layout.path] = placement if needs_offset else placement._replace(offset=0)
    for identity in assumptions.identities:
        if not _holds(identity, parts) and edited.keys().isdisjoint(identity.paths):
            firsts: dict[int, Path] = {}
            pairs = [(path, firsts.setdefault(id(parts[path]), path)) for path in identity.paths]
            same = {path: first for path, first in pairs if first != path} | same
    return Variation(same=same, placements=placements)


def _holds(assumption: Any, parts: Parts) -> bool:
    try:
        assumption.check(parts)
    except InputError:
        return False
    return True
