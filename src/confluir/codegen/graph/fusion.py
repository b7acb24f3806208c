"""Decides which tensors go to memory, and inlines every other one into its reader.

A reduction is an expression like any other, so a softmax or a layer norm becomes one kernel: its statistics are
inlined, and the loop order lets the emitter compute them once a row.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from confluir.codegen.graph.contractions import is_contraction
from confluir.codegen.graph.expr import Checked, Expr, Load, Opaque, Reduce, When, applies, contains, is_expensive, walk
from confluir.codegen.graph.joining import parts_of
from confluir.codegen.graph.nodes import Node, has_too_many_divisions, reachable, source_of
from confluir.codegen.graph.ops import Op
from confluir.codegen.graph.padding import padding_of
from confluir.codegen.graph.rewriting import rewrite
from confluir.codegen.graph.single_queries import mark_single_queries
from confluir.formula import Symbol, estimate, extent, product

_MAX_KERNEL_OPS = 120
_MAX_COPIES = 3
_MIN_PARALLEL_ROWS = 4
_SERIAL_ELEMENTS = 1 << 15
_LONG_REDUCTION = 64


@dataclass
class _Use:
    """All the loads of one node from one kernel."""

    loads: dict[Load, None] = field(default_factory=dict)
    rows: set[frozenset[Symbol]] = field(default_factory=set)  # outer loops that would make a broadcast load free
    repeats: bool = False  # whether some element would be computed more than once


def fuse(outputs: Sequence[Node], floor: int = 0) -> list[Node]:
    """The nodes that remain, producers first. They now load only from each other, and from nodes before `floor`."""
    nodes = reachable(outputs, floor)
    outside = _computed_from_weights(nodes) if floor else set()
    nodes = [node for node in nodes if node not in outside]
    in_memory = {source for node in nodes if node.producer for source in node.sources}
    for node in nodes if floor else ():
        node.frozen = False  # a body is not worth a second pass over it just to prepare its constants
    mark_single_queries(nodes)
    anchors = _latest_reductions(nodes)
    uses: dict[Node, dict[Node, _Use]] = defaultdict(dict)
    inlined: dict[Expr, Expr] = {}
    sizes: dict[Node, int] = {}
    guards: dict[Expr, bool] = {}

    def note_loads(root: Node, body: Expr, scope: frozenset[Symbol], guarded: bool) -> None:
        for load, around, is_guarded in _loads_in_scope(body, scope, guarded):
            use = uses[source_of(load)].setdefault(root, _Use())
            use.loads[load] = None
            use.repeats |= _elements(load.loops) > estimate(source_of(load).numel) or is_contraction(root)
            use.repeats |= has_too_many_divisions(load)
            if load.loops != around:
                use.rows.add(load.loops)
                use.repeats |= is_guarded or not load.loops <= set(root.variables)
            guards[load] = guards.get(load, False) or is_guarded

    for node in reversed(nodes):
        if node.expr is None:
            continue
        size = sum(1 for _ in walk(node.expr))
        root, use = next(iter(uses[node].items()), (node, _Use()))
        is_movable = not node.pinned and node not in in_memory
        fits = is_movable and len(uses[node]) == 1 and sizes[root] + size * len(use.loads) <= _MAX_KERNEL_OPS
        if not (fits and _should_inline(node, root, use, anchors[node])):
            sizes[node] = size
            note_loads(node, node.expr, frozenset(node.variables), False)
            continue
        sizes[root] += (size - 1) * len(use.loads)
        root.rows = next((rows for rows in use.rows if rows != set(root.variables)), root.rows)
        for load in use.loads:
            body = node.computed_at(load.indices)
            inlined[load] = rounded_alike(body) if len(use.loads) > 1 else body
            note_loads(root, body, load.loops, guards[load])

    for root in sizes:
        assert root.expr is not None
        root.expr = rewrite(root.expr, expansions=inlined)
    return [node for node in reachable(outputs, floor) if node not in outside]


def _computed_from_weights(body: Sequence[Node]) -> set[Node]:
    """What a body leaves to the code around it, which prepares it once. A check has to wait until the body runs."""
    own, movable, wanted = set(body), set[Node](), set[Node]()
    for node in body:
        is_plain = node.frozen and node.expr is not None and node.strides is None and not node.pinned
        if is_plain and node.expr and not contains(node.expr, Checked) and own.intersection(node.sources) <= movable:
            movable.add(node)
            if any(source not in own or source in wanted for source in node.sources):
                wanted.add(node)
    return own.intersection(reachable(wanted, body[0].serial)) if wanted else wanted


def rounded_alike(value: Expr) -> Expr:
    """Every copy of a product has to round alike, or `x - max(x)` could exceed zero."""
    return Opaque(value.dtype, value) if applies(value, Op.MULF) else value


def _should_inline(node: Node, root: Node, use: _Use, anchor: Node | None) -> bool:
    assert node.expr is not None
    if use.repeats or node.strides is not None or is_contraction(node) or (node.frozen and not root.frozen):
        return False
    if anchor is not None and (padding := padding_of(root)) and padding.inner is node:
        return False  # it can be written in place, perhaps by an epilogue
    if anchor is not None and _is_joined_epilogue(node, root, anchor):
        return False
    if _is_long_reduction(node) and any(not load.loops <= set(root.variables) for load in use.loads):
        return False  # inside another reduction, that one's lanes would have to gather its terms
    follows_reduction = anchor is not None and not is_contraction(anchor)
    if len(use.loads) > 1:
        # What follows a contraction is free in its epilogue; a reduction is never worth repeating.
        is_cheap = anchor is None and not any(map(is_expensive, walk(node.expr)))
        if len(use.loads) > _MAX_COPIES or anchor is node or not (follows_reduction or is_cheap):
            return False
    rows = (use.rows | {root.rows} if root.rows else use.rows) - {frozenset(root.variables)}
    if not use.rows or not rows:
        return True
    is_parallel = _elements(next(iter(rows))) >= _MIN_PARALLEL_ROWS or estimate(root.numel) <= _SERIAL_ELEMENTS
    return follows_reduction and len(rows) == 1 and is_parallel and frozenset() not in rows


def _is_joined_epilogue(node: Node, root: Node, anchor: Node) -> bool:
    """Whether a product can write `node` straight into the concatenation `root`."""
    return anchor.shape == node.shape and any(part.tensor is node for part in parts_of(root)) and is_contraction(anchor)


def _is_long_reduction(node: Node) -> bool:
    return isinstance(node.expr, Reduce) and _elements(frozenset(node.expr.variables)) >= _LONG_REDUCTION


def _latest_reductions(nodes: Sequence[Node]) -> dict[Node, Node | None]:
    """For each node, the last reduction or contraction that it is computed from, itself included."""
    latest: dict[Node, Node | None] = {}
    for node in nodes:
        earlier = [found for source in node.sources if (found := latest.get(source)) and found.frozen == node.frozen]
        is_reduction = isinstance(node.expr, Reduce)
        latest[node] = node if is_reduction else max(earlier, key=lambda found: found.serial, default=None)
    return latest


def _loads_in_scope(
    body: Expr, scope: frozenset[Symbol], guarded: bool
) -> Iterator[tuple[Load, frozenset[Symbol], bool]]:
    """Each load, with the loops that run around it and whether a condition keeps it from being hoisted."""
    seen, stack = set(), [(body, scope, guarded)]
    while stack:
        if (item := stack.pop()) in seen:
            continue
        seen.add(item)
        part, around, is_guarded = item
        if isinstance(part, Load):
            yield part, around, is_guarded
        if isinstance(part, Reduce):
            around = around | set(part.variables)
        stack += [(child, around, is_guarded or isinstance(part, When)) for child in part.children]


def _elements(variables: frozenset[Symbol]) -> int:
    return estimate(product(map(extent, variables)))
