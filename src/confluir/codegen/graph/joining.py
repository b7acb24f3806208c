"""Concatenates without copying: products write their columns straight into the joined tensor."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from confluir.codegen.graph.contractions import contractions_into, strides_for
from confluir.codegen.graph.expr import Expr, Holds, Load, Store, When
from confluir.codegen.graph.neighbours import Neighbours
from confluir.codegen.graph.nodes import Node, define, source_of
from confluir.formula import Size
from confluir.ir.shapes import replaced


class Part(NamedTuple):
    """A tensor that makes up a concatenation, from `start` on along `dim`."""

    tensor: Node
    dim: int
    start: int


def parts_of(node: Node) -> list[Part]:
    """In order. Those at fixed positions only, and none if the layout of `node` is not ours to choose."""
    if not isinstance(node.expr, When) or node.strides is not None or node.frozen or node.pinned or node.rows:
        return []
    sizes = [(dim, size) for dim, size in enumerate(node.shape) if isinstance(size, int)]
    return [part for dim, size in sizes for part in _parts_between(node, dim, node.expr, 0, size)]


def _parts_between(node: Node, dim: int, value: Expr, start: int, end: int) -> Iterator[Part]:
    if isinstance(value, When) and isinstance(value.condition, Holds):
        middle = node.index[dim] - value.condition.condition
        if isinstance(middle, int) and start < middle < end:
            yield from _parts_between(node, dim, value.if_false, start, middle)
            yield from _parts_between(node, dim, value.if_true, middle, end)
    elif isinstance(value, Load):
        tensor, shifted = source_of(value), replaced(node.index, dim, node.index[dim] - start)
        if tensor.shape == replaced(node.shape, dim, end - start) and value is tensor.load(shifted):
            yield Part(tensor, dim, start)


def frame_joined_tensors(nodes: Sequence[Node], graph: Neighbours) -> dict[Node, list[Part]]:
    """Puts products inside the tensors that join their columns, and returns those. Paddings have to be framed first."""
    found = {}
    for node in nodes:
        if node in graph.optional and (parts := [part for part in parts_of(node) if _frame(node, part, graph)]):
            found[node] = parts
            graph.optional.remove(node)
    return found


def _frame(node: Node, part: Part, graph: Neighbours) -> bool:
    """Whether the part could be put in `node`. The columns come last, as the product would have them anyway."""
    tensor = part.tensor
    if tensor not in graph.optional or tensor.frozen:
        return False
    product = next(contractions_into(tensor, graph, lambda options: options[:1]), None)
    if product is None or product.index[part.dim] != product.column.formula:
        return False
    outer, corner = node.frame or (node, (0,) * len(node.shape))
    tensor.frame = outer, replaced(corner, part.dim, corner[part.dim] + part.start)
    tensor.strides = node.strides = node.strides or strides_for(tensor, product.index, product.column)
    graph.optional.remove(tensor)
    return True


def gaps(node: Node, parts: Sequence[Part]) -> Iterator[Node]:
    """Stores that compute what lies before, between and after the parts."""
    dim = parts[0].dim
    starts = [0, *(part.start + part.tensor.shape[dim] for part in parts)]
    for start, end in zip(starts, [*(part.start for part in parts), node.shape[dim]], strict=True):

        def element(i: tuple[Size, ...], start: Size = start) -> Expr:
            place = replaced(i, dim, i[dim] + start)
            return Store(node.dtype, node.computed_at(place), node.load(place))

        if start != end:
            gap = define(replaced(node.shape, dim, end - start), node.location, element)
            gap.pinned = gap.is_store = True
            yield gap
