"""Pads without copying: the tensor is computed in the middle of the padded one, which then only lacks its border."""

from collections.abc import Iterator
from typing import NamedTuple

from confluir.codegen.graph.expr import Expr, within
from confluir.codegen.graph.nodes import Node, define
from confluir.formula import Size, maximum, minimum


class Padding(NamedTuple):
    inner: Node
    before: tuple[int, ...]
    filler: Expr


def padding_of(node: Node) -> Padding | None:
    """How `node` surrounds another tensor with a constant, if that is all that it does, by fixed amounts."""
    if node.expr is None or node.expr.op != "when" or node.strides is not None or node.frozen or node.pinned:
        return None
    condition, load, filler = node.expr.args
    if load.op != "load" or filler.op != "constant" or len(load.detail.indices) != len(node.shape):
        return None
    inner = load.detail.buffer
    if inner.expr is None or inner.strides is not None or inner.frozen or inner.pinned or inner.numel == 0:
        return None
    before = tuple(own - read for own, read in zip(node.index, load.detail.indices, strict=True))
    after = [outer - size - low for outer, size, low in zip(node.shape, inner.shape, before, strict=True)]
    if not all(isinstance(amount, int) and amount >= 0 for amount in (*before, *after)):
        return None
    return Padding(inner, before, filler) if condition is within(load.detail.indices, inner.shape) else None


def borders(node: Node, padding: Padding) -> Iterator[Node]:
    """Stores that fill the two margins of each dimension in turn."""
    for dim, (size, low) in enumerate(zip(padding.inner.shape, padding.before, strict=True)):

        def element(i: tuple[Size, ...], dim: int = dim, size: Size = size, low: int = low) -> Expr:
            position = i[dim] + size * minimum(maximum(i[dim] - low + 1, 0), 1)
            return Expr("kept", node.dtype, (padding.filler, node.load((*i[:dim], position, *i[dim + 1 :]))))

        if node.shape[dim] != size:
            border = define((*node.shape[:dim], node.shape[dim] - size, *node.shape[dim + 1 :]), node.location, element)
            border.pinned = border.is_store = True
            yield border
