"""Recognizes matrix products and convolutions by their indexing alone, and fuses what follows into them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from confluir import dtypes
from confluir.codegen.graph import iteration
from confluir.codegen.graph.expr import Expr, Given, loads, walk
from confluir.codegen.graph.nodes import Node
from confluir.codegen.graph.rewriting import rewrite
from confluir.formula import (
    Size,
    Symbol,
    coefficient,
    estimate,
    extent,
    loop_symbols,
    recombine,
    row_major_strides,
    substitute,
)

_PRODUCTS = {("arith.addf", "arith.mulf"), ("arith.addi", "arith.muli")}
_MIN_COLUMNS = 4


@dataclass(frozen=True)
class Contraction:
    """`output[index] = epilogue(sum of left * right over depth)`, for each batch, row and column.

    Only `left` depends on the rows and only `right` on the column, which is the dimension that is vectorized.
    """

    batch: tuple[Symbol, ...]
    rows: tuple[Symbol, ...]
    column: Symbol
    depth: tuple[Symbol, ...]
    left: Expr
    right: Expr
    output: Node
    index: tuple[Size, ...]
    inverse: dict[Symbol, Size]  # each of our variables in terms of the output's
    epilogue: Expr
    location: str

    @property
    def sources(self) -> list[Node]:
        return [load.detail.buffer for load in loads(self.left, self.right, self.epilogue)]


def is_contraction(node: Node) -> bool:
    return recognize(node) is not None


def recognize(node: Node) -> Contraction | None:
    total = node.expr
    if total is None or total.op != "reduce" or (total.detail.combine, total.args[0].op) not in _PRODUCTS:
        return None
    if node.dtype.wide is not node.dtype or node.dtype is dtypes.bool_:
        return None
    options = []
    for left, right in (total.args[0].args, total.args[0].args[::-1]):
        rows = tuple(v for v in node.variables if v in left.free and v not in right.free)
        is_frozen = all(load.detail.buffer.frozen for load in loads(right))
        for column in node.variables:
            # Packing `right` at run time pays only if it is used for more than one row.
            if column in right.free - left.free and (rows or is_frozen):
                is_wide = estimate(extent(column)) >= _MIN_COLUMNS
                merit = (
                    not _slides(right, total.detail.variables, left),
                    is_wide,
                    is_frozen,
                    node.variables.index(column),
                )
                options.append((merit, left, right, rows, column))
    if not options:
        return None
    _, left, right, rows, column = max(options, key=lambda option: option[0])
    batch = tuple(v for v in node.variables if v not in rows and v != column)
    inverse: dict[Symbol, Size] = {v: v.formula for v in node.variables}
    accumulator = Expr("given", node.dtype, detail=Given("product", tuple(inverse.values())))
    depth = total.detail.variables
    return Contraction(batch, rows, column, depth, left, right, node, node.index, inverse, accumulator, node.location)


def _slides(operand: Expr, depth: Sequence[Symbol], other: Expr) -> bool:
    """Whether it is read through a moving window, so that packing would copy each element many times."""
    used = [loop_symbols(size) for size in iteration.formulas_in(operand)]
    return any(variables.intersection(depth) and variables.difference(depth, other.loops) for variables in used)


def with_epilogue(contraction: Contraction, reader: Node) -> Contraction | None:
    """The contraction writing `reader` directly, if that reads each of its results once, through any reshape."""
    assert reader.expr is not None
    own = [load for load in loads(reader.expr) if load.detail.buffer is contraction.output]
    if len(own) != 1 or reader.is_store or reader.frozen != contraction.output.frozen:
        return None
    if any(part.op in ("reduce", "atomic") for part in walk(reader.expr)):
        return None
    forward = contraction.output.values_at(own[0].detail.indices)
    backward = _invert(forward, reader.variables)
    if backward is None:
        return None
    index = tuple(substitute(position, backward) for position in reader.index)
    strides = reader.strides or strides_for(reader, index, contraction.column)
    if coefficient(offset_of(index, strides), contraction.column) != 1:
        return None
    epilogue = rewrite(reader.expr, values=backward, expansions={own[0]: contraction.epilogue})
    return replace(contraction, output=reader, index=index, inverse=forward, epilogue=epilogue)


def strides_for(node: Node, index: Sequence[Size], column: Symbol) -> tuple[Size, ...]:
    """The layout in which the columns are contiguous: channels last, for a convolution."""
    order = sorted(range(len(index)), key=lambda dim: column in loop_symbols(index[dim]))
    return strides_in_order(node.stored_shape, order)


def strides_in_order(shape: Sequence[Size], order: Sequence[int]) -> tuple[Size, ...]:
    strides = dict(zip(order, row_major_strides([shape[dim] for dim in order]), strict=True))
    return tuple(strides[dim] for dim in range(len(shape)))


def offset_of(index: Sequence[Size], strides: Sequence[Size]) -> Size:
    return recombine(sum((position * stride for position, stride in zip(index, strides, strict=True)), 0))


def _invert(forward: dict[Symbol, Size], variables: Sequence[Symbol]) -> dict[Symbol, Size] | None:
    """`variables` in terms of the keys of `forward`, if each key is a mixed-radix number with digits of its own."""
    digits, joined = iteration.split(variables, list(forward.values()))
    solved: dict[Symbol, Size] = {}
    for key, size in forward.items():
        remaining = substitute(size, joined)
        weight: Size = 1
        while remaining != 0:
            digit = next((d for d in digits if d not in solved and coefficient(remaining, d) == weight), None)
            if digit is None:
                return None
            remaining -= digit.formula * weight
            solved[digit] = key.formula // weight if remaining == 0 else key.formula // weight % extent(digit)
            weight *= extent(digit)
        if weight != extent(key):
            return None
    return {v: substitute(joined[v], solved) for v in variables} if len(solved) == len(digits) else None
