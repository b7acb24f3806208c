"""Divides a graph into as few native segments as its eager ops allow.

Views and arithmetic on sizes belong to neither side, and are repeated by each that needs them. So a result that is
a view in eager is the same view here, of the same memory.
"""

import operator
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch

from confluir.dynamo import kinds, layouts
from confluir.dynamo.kinds import value_of
from confluir.formula import symbol
from confluir.frontends.torch.op_kinds import is_native, is_random
from confluir.frontends.torch.sizes.formulas import to_formula
from confluir.offload.partition.turns import by_turn, earliest_turns

_ATEN = torch.ops.aten


@dataclass
class Piece:
    """The nodes of one native segment, in order; the values that it is given; and those that it hands on."""

    nodes: list[Any]
    inputs: list[Any]
    outputs: list[Any] = field(default_factory=list)


def why_eager(node: Any) -> str | None:
    """The reason, for a node that is not worth trying to compile."""
    op = kinds.op_of(node)
    if not isinstance(op, torch._ops.OperatorBase):
        return "it is a Python function"
    if is_random(op):
        return "it draws random numbers"
    is_made_functional = node.target is torch.ops.higher_order.auto_functionalized
    if hasattr(op, "_schema") and op._schema.is_mutable and not is_made_functional:
        return "it updates a tensor in place"
    if (op is not node.target and not is_made_functional) or kinds.is_assertion(node) or value_of(node) is None:
        return "it has an effect"
    for tensor in (tensor for part in (node, *node.all_input_nodes) for tensor in kinds.tensors_of(part)):
        if not is_native(tensor):
            layout = "" if tensor.layout is torch.strided else f"{tensor.layout} "
            return f"it works on a {layout}{tensor.dtype} tensor on {tensor.device}".replace("torch.", "")
    is_addressed = any(user.target is _ATEN.as_strided.default for user in node.users)
    if is_addressed and not kinds.is_view(node) and layouts.has_gaps(value_of(node)):
        return "as_strided depends on the gaps in its result"
    if op is _ATEN.as_strided.default and len(node.args) > 3 and kinds.base_of(node).op == "placeholder":
        return "Dynamo does not guard where an input starts in its storage"
    return None


def has_formula(expression: sympy.Expr) -> bool:
    try:
        to_formula(expression, lambda _: symbol("n"))
    except KeyError:
        return False
    return True


class Sizes:
    """Which numbers of a graph are formulas of its symbolic inputs."""

    def __init__(self, graph: Any) -> None:
        given = [node for node in graph.find_nodes(op="placeholder") if isinstance(value_of(node), torch.SymInt)]
        self.symbols = {value_of(node).node.expr: node for node in given if value_of(node).node.expr.is_Symbol}

    def is_known(self, node: Any) -> bool:
        """Whether Python can compute it from the inputs, with no tensor at hand."""
        return isinstance(value_of(node), torch.SymInt) and self.can_compute(value_of(node))

    def can_compute(self, size: Any) -> bool:
        return layouts.expression_of(size).free_symbols <= self.symbols.keys()

    def is_formula(self, node: Any) -> bool:
        return self.is_known(node) and has_formula(value_of(node).node.expr)

    def needed_by(self, nodes: Iterable[Any]) -> list[Any]:
        used: set[sympy.Symbol] = set()
        for node in nodes:
            sizes = [value_of(node).node.expr] if self.is_formula(node) else kinds.sizes_of(node)
            used.update(*(size.free_symbols for size in sizes))
        return [node for name, node in self.symbols.items() if name in used]


class Partition:
    """`steps` holds pieces and eager nodes, in an order in which they can run."""

    def __init__(self, graph: Any, sizes: Sizes, eager: Collection[Any]) -> None:
        parts = graph.find_nodes(op="call_function", target=operator.getitem)
        self._sizes, self._eager = sizes, {*eager}
        for part in parts:
            if part.args[0] in self._eager:
                self._eager.add(part)
        self._places = {node: place for place, node in enumerate(graph.nodes)}
        self.steps: list[Any] = []
        for nodes in self._turns():
            self.steps += nodes if nodes[0] in self._eager else [self._piece(nodes)]

        pieces = [step for step in self.steps if isinstance(step, Piece)]
        wanted = [node for piece in pieces for node in piece.inputs]
        wanted += [source for node in [*self._eager, graph.output_node()] for source in node.all_input_nodes]
        self.outside = self._with_sources(wanted)  # all that Python needs
        for piece in pieces:
            piece.outputs = [node for node in piece.nodes if node in self.outside and not self.is_shared(node)]

    def is_shared(self, node: Any) -> bool:
        is_free = node.op == "call_function" and (kinds.is_view(node) or kinds.is_arithmetic(node))
        return is_free and node not in self._eager

    def _turns(self) -> list[list[Any]]:
        """The nodes that are not shared, each in the earliest turn that it can have."""
        nodes, producers = list(self._places), list[list[int]]()
        previous_eager: list[int] = []
        for place, node in enumerate(nodes):
            is_known = kinds.is_arithmetic(node) and self._sizes.is_known(node)
            producers.append([] if is_known else [self._places[source] for source in node.all_input_nodes])
            if node in self._eager and node.target is not operator.getitem and not kinds.is_assertion(node):
                producers[place] += previous_eager  # these keep their order, for random numbers and effects
                previous_eager = [place]
        shared = {place for place, node in enumerate(nodes) if node.op != "call_function" or self.is_shared(node)}
        owned = set(range(len(nodes))) - shared
        turns = earliest_turns(producers, {place for place in owned if nodes[place] not in self._eager}, shared)
        return [[nodes[place] for place in group] for group in by_turn(owned, turns)]

    def _piece(self, own: list[Any]) -> Piece:
        nodes, inputs, stack = set(own), set(), list(own)
        while stack:
            for source in set(stack.pop().all_input_nodes) - nodes:
                if source.op == "get_attr" or (self.is_shared(source) and not self._sizes.is_formula(source)):
                    nodes.add(source)
                    stack.append(source)
                else:
                    inputs.add(source)
        return piece_of(
            sorted(nodes, key=self._places.__getitem__), sorted(inputs, key=self._places.__getitem__), self._sizes
        )

    def _with_sources(self, nodes: list[Any]) -> set[Any]:
        """With the nodes from which the shared ones among them are computed."""
        found = set()
        while nodes:
            if (node := nodes.pop()) not in found:
                found.add(node)
                if self.is_shared(node) and not (node.target in kinds.SIZE_QUERIES and self._sizes.is_known(node)):
                    nodes += node.all_input_nodes
        return found


def piece_of(nodes: list[Any], inputs: list[Any], sizes: Sizes) -> Piece:
    """The symbols come first, so that no size has to be solved for."""
    return Piece(nodes, list(dict.fromkeys([*sizes.needed_by([*inputs, *nodes]), *inputs])))


def single_op_piece(node: Any, sizes: Sizes) -> Piece:
    """A piece for trying out one op."""
    parts = list(node.users) if isinstance(value_of(node), tuple | list) else []
    constants = [source for source in node.all_input_nodes if source.op == "get_attr"]
    piece = piece_of([*constants, node, *parts], [x for x in node.all_input_nodes if x not in constants], sizes)
    piece.outputs = [part for part in parts or [node] if value_of(part) is not None]
    return piece
