"""The schedule and the memory plan as JSON, for dumps and for `confluir explain`. Sizes are formulas, as text."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from confluir.codegen.graph.nodes import Node
from confluir.codegen.graph.producers import ProviderCall
from confluir.codegen.kernels.steps import Step
from confluir.codegen.program.routines import Routine


def describe_plan(routine: Routine, sources: Mapping[Node, Sequence[Node]]) -> str:
    """`sources` is what each node read before fusion."""
    steps = routine.steps
    uses: dict[Node, list[int]] = {}
    for number, step in enumerate(steps):
        for node in step.buffers:
            uses.setdefault(node, []).append(number)
    tensors = [
        {
            "name": repr(node),
            "type": f"{node.dtype}{list(node.shape)}",
            "location": node.location,
            "arena": number,
            "offset": str(place.offset),
            "bytes": str(node.nbytes),
            "first": uses[node][0],
            "last": uses[node][-1],
        }
        for number, stage in enumerate(routine.stages)
        for node, place in stage.places.items()
        if place.base == stage.arena_at and node in uses
    ]
    stored = {*uses, *(node for step in steps for node in step.outputs)}
    described = [_step(step, _fused_locations(step, sources, stored)) for step in steps]
    return json.dumps({"steps": described, "tensors": tensors}, indent=1)


def _step(step: Step, fused: Sequence[str]) -> dict[str, Any]:
    role = "offloaded" if isinstance(step.kernel, ProviderCall) else "kernel" if step.is_call else "check"
    return {
        "role": role,
        "site": step.kernel.site if isinstance(step.kernel, ProviderCall) else None,
        **vars(step.info),
        "fused": fused,
        "writes": [repr(node) for node in step.outputs],
        "inside": [vars(inner.info) for inner in list(step.walk())[1:] if inner.is_call],
    }


def _fused_locations(step: Step, sources: Mapping[Node, Sequence[Node]], stored: Collection[Node]) -> list[str]:
    """Where the work comes from that the step does: all between its outputs and the nearest tensors in memory."""
    found, waiting = set(step.outputs), list(step.outputs)
    while waiting:
        for node in sources.get(waiting.pop(), ()):
            if node not in found and node not in stored and not node.frozen and node.slot is None:
                found.add(node)
                waiting.append(node)
    return list(dict.fromkeys(node.location for node in sorted(found, key=lambda node: node.serial)))
