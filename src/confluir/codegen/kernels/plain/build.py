"""Makes a step of an op that is left to upstream."""

from confluir.codegen.graph.neighbours import Neighbours
from confluir.codegen.graph.nodes import Node
from confluir.codegen.graph.producers import PlainLoops
from confluir.codegen.isa import Isa
from confluir.codegen.kernels.family import Match, Planner
from confluir.codegen.kernels.steps import Step, describe


def match(node: Node, graph: Neighbours, isa: Isa) -> Match[PlainLoops] | None:
    return Match(node.producer) if isinstance(node.producer, PlainLoops) else None


def build(plain: PlainLoops, planner: Planner) -> None:
    # An input that was copied for this op alone can be copied straight to the output that starts as it.
    for number, output in enumerate(plain.outputs):
        start = None if (position := plain.replaced_input(number)) is None else plain.inputs[position]
        if start is None or start in planner.aliases or start.numel == 0:
            continue
        if (start.frozen, start.shape, start.dtype) == (output.frozen, output.shape, output.dtype):
            planner.aliases[start] = output
    info = describe(f"plain loops ({plain.op.name})", plain.outputs[0])
    planner.add(Step(plain, (*plain.inputs, *plain.outputs), tuple(plain.outputs), info))
