"""Lets entry points share their prepared weights: where two would compute the same tensor, the first one does."""

from collections import Counter
from collections.abc import Hashable, Sequence

from confluir.codegen.graph.nodes import Node
from confluir.codegen.kernels.steps import Fused, Step


class Preparation:
    """The steps that depend on weights alone, for all entry points."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._computed: dict[Hashable, Node] = {}
        self._replaced: dict[Node, Node] = {}

    def add(self, steps: Sequence[Step]) -> None:
        writers = Counter(node for step in steps for node in step.written)
        for step in map(self.reading_shared, steps):
            output = step.outputs[0]
            if isinstance(step.kernel, Fused) and step.written == (output,) and writers[output] == 1:
                key = step.kernel, output.dtype, output.nbytes, *(n if n is not output else None for n in step.buffers)
                if (first := self._computed.setdefault(key, output)) is not output:
                    self._replaced[output] = first
                    continue
            self.steps.append(step)

    def reading_shared(self, step: Step) -> Step:
        return step.on(self._replaced.get(node, node) for node in step.buffers)
