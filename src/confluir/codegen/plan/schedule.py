"""Asks the families of kernels which nodes they compute, and has them add their steps in order."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from confluir.codegen.graph.joining import frame_joined_tensors, gaps
from confluir.codegen.graph.neighbours import Neighbours
from confluir.codegen.graph.nodes import Node, Producer
from confluir.codegen.graph.padding import Padding, borders, frame_padded_tensors
from confluir.codegen.graph.producers import Body, EarlierBlocks, EndOfBlock, Measure, ProviderCall
from confluir.codegen.graph.requantizing import shorten_rounding
from confluir.codegen.isa import Isa
from confluir.codegen.kernels.contraction.left_storage import store_as_multiplied
from confluir.codegen.kernels.families import FAMILIES
from confluir.codegen.kernels.family import Family, Match, Packed, PlannedBody
from confluir.codegen.kernels.functions import tile
from confluir.codegen.kernels.loops.build import add_loops
from confluir.codegen.kernels.steps import Step, describe
from confluir.codegen.plan.memory import bounded, plan_arena
from confluir.codegen.plan.repeats import with_earlier_blocks
from confluir.codegen.plan.tied_tables import looking_up_in_panels
from confluir.formula import Symbol, maximum

_Choice = tuple[Family[Any, Any, Any], Match[Any]]


class Schedule:
    """`steps` in the order to run them. It is the `Planner` that the families are given."""

    def __init__(
        self,
        nodes: Sequence[Node],
        isa: Isa,
        homes: Mapping[Node, Node],
        sizes: Sequence[Symbol] | None = None,
        uses_all_threads: bool = True,
    ) -> None:
        """`sizes` are those that the control flow around a body defines."""
        self.isa, self.aliases, self.uses_all_threads = isa, dict(homes), uses_all_threads
        self.local: Collection[Node] = set(nodes)
        self.steps: list[Step] = []
        self.packed: dict[Node, Packed] = {}
        self._sizes, self._is_body = tuple(sizes or ()), sizes is not None
        self._made: dict[Hashable, Node] = {}

        store_as_multiplied(nodes, isa)
        for node in nodes:
            shorten_rounding(node)
        graph = Neighbours(nodes)
        paddings = frame_padded_tensors(nodes, graph)
        joins = frame_joined_tensors(nodes, graph)
        self.aliases |= {part.tensor: node for node, parts in joins.items() for part in parts}
        own = [node for node in nodes if node.producer is None or node is node.producer.outputs[0]]
        marks = {node for node in own if isinstance(node.producer, EarlierBlocks | EndOfBlock)}
        unmatched = {*paddings, *joins, *marks}
        choices = _choose([node for node in own if node not in unmatched], graph, isa)
        for node in own:
            if node in paddings:
                self._add_borders(node, paddings[node])
            elif node in joins:
                for gap in gaps(node, joins[node]):
                    add_loops(self, gap)
            elif node in choices:
                family, match = choices[node]
                family.build(match.found, self)
            elif node.producer is not None:
                self._add_between_kernels(node.producer)
        self.steps = [looking_up_in_panels(step, self.packed) for step in self.steps]
        if marks:
            self.steps = with_earlier_blocks(self.stored(self.steps), self._owner)

    def add(self, step: Step) -> None:
        self.steps.append(replace(step, sizes=self._sizes))

    def once(self, key: Hashable, make: Callable[[], Node]) -> Node:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def plan_body(
        self, body: Body, counters: Sequence[Symbol], outer: Collection[Node], uses_all_threads: bool
    ) -> PlannedBody:
        inner = Schedule(body.nodes, self.isa, body.homes, (*self._sizes, *counters), uses_all_threads)
        all_steps, unknown = inner.stored(inner.steps), set(inner._sizes).difference(self._sizes)
        # Weights are packed once, and not each time that the body runs.
        self.steps += [replace(step, sizes=()) for step in all_steps if step.outputs[0].frozen]
        steps = [step for step in all_steps if not step.outputs[0].frozen]
        weights = [node for step in steps for node in step.buffers if node.frozen]
        offsets, arena_bytes = plan_arena(steps, {*outer, *weights}, unknown)
        needs = [bounded(tile(s, self.isa).scratch_bytes, unknown, s.info.location) for s in steps if s.is_call]
        return PlannedBody(steps, offsets, arena_bytes, maximum(0, *needs))

    def stored(self, steps: Iterable[Step]) -> list[Step]:
        """The steps with every alias replaced by the node whose memory it shares."""
        return [step.on(map(self._owner, step.buffers)) for step in steps]

    def _owner(self, node: Node) -> Node:
        return self._owner(self.aliases[node]) if node in self.aliases else node

    def _add_borders(self, node: Node, padding: Padding) -> None:
        node.strides, self.aliases[padding.inner] = padding.inner.strides, node
        for border in borders(node, padding):
            add_loops(self, border, "border")

    def _add_between_kernels(self, producer: Producer) -> None:
        if isinstance(producer, EarlierBlocks):
            producer.outputs[1].strides = producer.inputs[0].strides
        written = producer.outputs if isinstance(producer, ProviderCall) else []
        info = describe(type(producer).__name__.lower(), producer.outputs[0])
        self.add(Step(producer, (*producer.inputs, *written), tuple(producer.outputs), info))
        self._sizes += (producer.symbol,) if isinstance(producer, Measure) and self._is_body else ()


def _choose(nodes: Sequence[Node], graph: Neighbours, isa: Isa) -> dict[Node, _Choice]:
    """From the last node back, so that a kernel absorbs what leads up to it, unless an earlier family wants that."""
    choices, absorbed = {}, set[Node]()
    for node in reversed(nodes):
        for rank, family in enumerate(FAMILIES if node not in absorbed else ()):
            match = family.match(node, graph, isa)
            if match and not any(other.match(part, graph, isa) for part in match.absorbed for other in FAMILIES[:rank]):
                choices[node] = family, match
                absorbed.update(match.absorbed)
                break
    return choices
