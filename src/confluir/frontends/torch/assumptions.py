"""What a trace of torch code assumed of its arguments."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from confluir.frontends.call import ExampleCall
from confluir.frontends.probing.probe import Probe
from confluir.frontends.torch.call_log import CallLog
from confluir.frontends.torch.layouts import Demands, LayoutWatch, Question, confirmed, may_depend_on_layout
from confluir.runtime.assumptions import Assumptions, Layout, Placement, dense_strides
from confluir.runtime.signature import Signature
from confluir.runtime.tree import Path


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

    layouts = _layouts(confirmed(traced.layouts.demands, answering), call.paths, traced.layouts.placements)
    return probe.signature(traced.log, lambda varied: rehearse(varied, None).log, layouts, "torch")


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
