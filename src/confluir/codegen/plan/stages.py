"""Groups the fused nodes into stages, each of which becomes one kernel."""

from collections import defaultdict
from collections.abc import Sequence

from confluir.codegen.graph.contractions import Contraction, recognize, with_epilogue
from confluir.codegen.graph.nodes import Node, Producer
from confluir.codegen.kernels.attention.match import Attention, raise_attention

Stage = Node | Contraction | Attention | Producer


def group(nodes: Sequence[Node]) -> list[Stage]:
    """Producers first; a fused stage stands where its last node stood."""
    readers: dict[Node, set[Node]] = defaultdict(set)
    for node in nodes:
        for source in node.sources:
            readers[source].add(node)

    stages: dict[Node, Stage] = {}

    def private_contractions(reader: Node) -> list[Contraction]:
        private = [stages.get(source) for source in reader.sources if readers[source] == {reader}]
        return [
            stage
            for stage in private
            if isinstance(stage, Contraction) and stage.output.strides is None and not stage.output.pinned
        ]

    for node in nodes:
        if node.producer is not None:
            stages.setdefault(node.producer.outputs[0], node.producer)
        elif node.expr is not None:
            stages[node] = recognize(node) or node
            unfused = [c for c in private_contractions(node) if c.epilogue.op == "given" and stages[node] is node]
            for contraction in sorted(unfused, key=lambda c: -c.output.serial):
                if fused := with_epilogue(contraction, node):
                    del stages[contraction.output]
                    stages[node] = fused
                    break

    for node, mix in list(stages.items()):
        if isinstance(mix, Contraction) and mix.left.op == "load":
            softmax: Node = mix.left.detail.buffer
            if isinstance(stages.get(softmax), Node) and len(readers[softmax]) == 1 and softmax.strides is None:
                for scores in private_contractions(softmax):
                    if attention := raise_attention(scores, softmax, mix):
                        del stages[scores.output], stages[softmax]
                        stages[node] = attention
                        break
    return list(stages.values())
