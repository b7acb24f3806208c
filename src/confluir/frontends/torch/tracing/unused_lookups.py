"""Keeps the lookups whose results nothing uses, which torch would drop although a bad index makes them fail."""

import torch
from torch.fx import Graph, Node

_ATEN = torch.ops.aten
_LOOKUPS = (_ATEN.embedding, _ATEN.gather, _ATEN.index, _ATEN.index_select, _ATEN.take, _ATEN.take_along_dim)
# An assertion stays in the program. This one always holds, but needs each element, and so checks each index.
_READ_WHOLE = (
    (_ATEN.ne.Scalar, 0),
    (_ATEN.sum.default,),
    (_ATEN.ge.Scalar, 0),
    (_ATEN._assert_async.msg, "index out of range"),
)


def keep_unused_lookups(graph: Graph) -> None:
    used: set[Node] = set()
    for node in list(reversed(graph.nodes)):
        if node not in used and not node.is_impure():
            if not _is_lookup(node):
                continue
            _read_whole(node)
        used.update(node.all_input_nodes)


def _is_lookup(node: Node) -> bool:
    if node.target is _ATEN.select.int:  # the trace has checked a constant position
        return isinstance(node.args[2], Node)
    return getattr(node.target, "overloadpacket", None) in _LOOKUPS


def _read_whole(lookup: Node) -> None:
    graph, last = lookup.graph, lookup
    for op, *others in _READ_WHOLE:
        with graph.inserting_after(last):
            last = graph.call_function(op, (last, *others))
        last.meta.update({key: value for key, value in lookup.meta.items() if key in ("custom", "stack_trace")})
