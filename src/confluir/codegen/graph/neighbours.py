"""Who reads what, among the nodes of one function or body."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from confluir.codegen.graph.nodes import Node


class Neighbours:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self.readers: dict[Node, set[Node]] = defaultdict(set)
        for node in nodes:
            for source in node.sources:
                self.readers[source].add(node)
        # Those that nothing obliges to be in memory.
        self.optional = {node for node in nodes if node.expr is not None and node.strides is None and not node.pinned}

    def is_private(self, node: Node, readers: Collection[Node]) -> bool:
        """Whether a kernel that computes all these readers may do without storing `node`."""
        return node in self.optional and self.readers[node].issubset(readers)
