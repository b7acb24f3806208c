"""Works out which inputs each run-time check is about, so that its error can name them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from confluir.codegen.graph.expr import Expr, loads, walk
from confluir.codegen.graph.nodes import Node, PlainLoops
from confluir.codegen.graph.rewriting import rewrite


def name_checked_inputs(nodes: Sequence[Node]) -> None:
    origins: dict[Node, frozenset[int]] = {}

    def origins_of(sources: Iterable[Node]) -> tuple[int, ...]:
        return tuple(sorted(frozenset().union(*(origins.get(source, ()) for source in sources))))

    def named(expr: Expr) -> Expr:
        if expr.op != "check":
            return expr
        inputs = origins_of(load.detail.buffer for load in loads(expr.args[1]))
        return Expr("check", expr.dtype, expr.args, replace(expr.detail, inputs=inputs))

    for node in nodes:
        is_input = node.slot is not None and node.expr is None and not node.frozen
        origins[node] = frozenset([node.slot or 0] if is_input else origins_of(node.sources))
        if isinstance(node.producer, PlainLoops):
            node.producer.checked_inputs = origins_of(x for x in node.producer.inputs if x.dtype.is_integer)
        elif node.expr is not None and any(part.op == "check" for part in walk(node.expr)):
            node.expr = rewrite(node.expr, named)
