"""What a trace of torch code assumed of its arguments."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from confluir.errors import Error
from confluir.frontends.call import ExampleCall
from confluir.frontends.probing.dataflow import Dataflow, outcome_of
from confluir.frontends.probing.probe import Probe
from confluir.frontends.torch.watching.call_log import CallLog
from confluir.frontends.torch.watching.layout_ops import may_depend_on_layout
from confluir.frontends.torch.watching.layout_questions import IS_A_COPY, Demands, Question
from confluir.frontends.torch.watching.layouts import LayoutWatch
from confluir.runtime.assumptions import Assumptions, Layout, Placement, dense_strides
from confluir.runtime.signature import Signature
from confluir.runtime.tree import Path

_MAX_RUNS = 16
_MAX_RUNS_FOR_A_LINE = 3


class Watched(Protocol):
    """One run of the source."""

    @property
    def log(self) -> CallLog: ...
    @property
    def layouts(self) -> LayoutWatch: ...


def probed_signature(
    probe: Probe,
    call: ExampleCall,
    traced: Watched,
    rehearse: Callable[[ExampleCall, frozenset[Question] | None], Watched],
) -> Signature:
    def answering(denied: frozenset[Question]) -> tuple[CallLog, LayoutWatch]:
        run = rehearse(call, denied)
        return run.log, run.layouts

    layouts = _layouts(_confirmed(traced.layouts.demands, answering), call.paths, traced.layouts.placements)
    return probe.signature(traced.log, lambda varied: rehearse(varied, None).log, layouts, "torch")


def _confirmed(suspected: Demands, rehearse: Callable[[frozenset[Question]], tuple[Dataflow, LayoutWatch]]) -> Demands:
    """Those of the trace's suspicions that hold up, and what the paths that it did not take add to them."""
    if not suspected:
        return {}
    try:
        reference, watch = rehearse(frozenset())
    except Error:
        return suspected
    spell = reference.speller({})
    expected = outcome_of(reference, spell, {}, {})
    found, tried, runs = watch.demands, set[Question](), 0

    pending = _in_batches(watch.questions)
    for denied in pending:
        at_stake = {influence: question.cause for question in denied for influence in question.influences}
        is_settled = any(question.influences <= found.keys() for question in denied)  # calls are held to the answer
        # Each question is denied at least once. Their combinations get the runs that are left.
        if is_settled or (runs >= _MAX_RUNS and denied <= tried):
            continue
        runs, tried = runs + 1, tried | denied
        try:
            run, watch = rehearse(denied)
        except Error:
            found = at_stake | found
            continue
        if outcome_of(run, spell, {}, {}) != expected:
            found = at_stake | found
        elif all(question.details != IS_A_COPY for question in denied):  # or else it is the trace's own path
            found = watch.demands | found
            larger = [denied | batch for batch in _in_batches(watch.questions) if runs < _MAX_RUNS or batch - tried]
            pending += [each for each in larger if each not in pending]
    return found


def _in_batches(questions: Iterable[Question]) -> list[frozenset[Question]]:
    """Each alone, unless one line asks many. A run for each layer of a model would take quadratic time."""
    by_line: dict[tuple[str, str], list[Question]] = {}
    for question in questions:
        by_line.setdefault((question.cause, question.details), []).append(question)
    batches = []
    for alike in by_line.values():
        batches += [frozenset(alike)] if len(alike) > _MAX_RUNS_FOR_A_LINE else [frozenset({each}) for each in alike]
    return batches


def of_exported(exported: Any, inputs: Sequence[Any], paths: Sequence[Path]) -> Assumptions | None:
    """Its Python code is gone, and with it all but what its ops make of the layout. `inputs` are placeholders."""
    if not may_depend_on_layout(exported.graph_module):
        return None
    with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()), torch.no_grad():
        values = {node: _sample(node.meta.get("val")) for node in exported.graph.find_nodes(op="placeholder")}
        watch = LayoutWatch([values[node] for node in inputs], frozenset())
        # A graph that cannot be run here, as when it computes with strides, holds for the exported layout alone.
        demands: Demands = {(position, "spacing"): "the exported program" for position in watch.placements}
        with contextlib.suppress(Exception):
            with watch:
                results = torch.fx.Interpreter(exported.graph_module).run(*values.values())
            watch.finish([results, *values.values()])
            demands = watch.demands
    return Assumptions(tuple(_layouts(demands, paths, watch.placements))) if demands else None


def _sample(value: Any) -> Any:
    """With the example's sizes."""
    if not isinstance(value, torch.Tensor):
        return value.node.hint if isinstance(value, torch.SymInt) else value
    shape, strides = (list(map(_sample, sizes)) for sizes in (value.shape, value.stride()))
    return torch.empty_strided(shape, strides, dtype=value.dtype)


def _layouts(demands: Demands, paths: Sequence[Path], placements: dict[int, Placement]) -> list[Layout]:
    layouts = []
    for (position, aspect), cause in sorted(demands.items()):
        traced = placements[position]
        strides = () if traced.strides == dense_strides(traced.shape, traced.order) else traced.strides
        layouts.append(Layout(paths[position], aspect, cause, traced.order, strides, traced.offset))
    return layouts
