"""From indices to offsets in memory."""

import operator
from collections.abc import Sequence

from confluir.codegen.graph.expr import Expr, Load
from confluir.codegen.graph.nodes import Node, source_of
from confluir.codegen.graph.rewriting import as_load, rewrite
from confluir.formula import Size, recombine, row_major_strides


def flatten(root: Expr) -> Expr:
    """Give every load one offset, according to its buffer's layout."""

    def flat(expr: Expr) -> Expr:
        if not isinstance(expr, Load) or expr.is_flat:
            return expr
        node = source_of(expr)
        assert node.strides is not None
        index = expr.indices if node.frame is None else tuple(map(operator.add, expr.indices, node.frame[1]))
        return Load(expr.dtype, node, (offset_of(index, node.strides),), True)

    return rewrite(root, flat)


def place_of(node: Node, index: Sequence[Size]) -> Load:
    return as_load(flatten(node.load(index)))


def strides_in_order(shape: Sequence[Size], order: Sequence[int]) -> tuple[Size, ...]:
    strides = dict(zip(order, row_major_strides([shape[dim] for dim in order]), strict=True))
    return tuple(strides[dim] for dim in range(len(shape)))


def offset_of(index: Sequence[Size], strides: Sequence[Size]) -> Size:
    return recombine(sum((position * stride for position, stride in zip(index, strides, strict=True)), 0))
