"""Picks the instruction for two operands, and brings each into the form that it reads."""

import math
from collections.abc import Sequence

from confluir.codegen.graph import iteration
from confluir.codegen.graph.expr import Expr, Load, loads
from confluir.codegen.graph.folding import constant, holds, when
from confluir.codegen.graph.layout import flatten, place_of
from confluir.codegen.graph.nodes import Node, define, define_dense, reads_only_weights, source_of
from confluir.codegen.graph.rewriting import as_load, moved, rewrite
from confluir.codegen.graph.widening import Narrow, narrowest
from confluir.codegen.isa import Dot
from confluir.codegen.kernels.contraction.kernel import Panels, Product
from confluir.codegen.kernels.contraction.tile import panel_vectors
from confluir.codegen.kernels.family import Planner
from confluir.codegen.kernels.loops.build import add_loops, copied
from confluir.dtypes import DType, float16
from confluir.formula import Size, Symbol, ceildiv, coefficient, estimate, extent, loop_symbols, loop_variable, product
from confluir.runtime.abi import CACHE_LINE

_PAGE = 4096
_LONG_DEPTH = 256
_MANY_PANELS = 12


def build_product(
    planner: Planner, left: Expr, right: Expr, depth: Sequence[Symbol], column: Symbol, location: str
) -> Product:
    """`left` is read in place, in any layout, as long as each row's elements lie at the same distances."""
    narrow_left, narrow_right = narrowest(left), narrowest(right)
    dot = planner.isa.best_dot(narrow_left.dtype, narrow_right.dtype, left.dtype)
    # Weights stay as narrow as they are stored, unless widening them in registers takes many instructions.
    stays_narrow = reads_only_weights(right) and (narrow_right.dtype is not float16 or planner.isa.converts_f16)
    stored = narrow_right.dtype if stays_narrow else dot.right
    left, right = flatten(_converted(planner, narrow_left, dot.left, location)), narrow_right.to(stored)

    loops, values = iteration.split(depth, iteration.formulas_in(left))
    left, right = rewrite(left, values=values), rewrite(right, values=values)
    neighbours = [loop_variable(dot.depth)] if dot.depth > 1 else []
    if neighbours:
        loops, (left, right) = _in_groups(loops, neighbours[0], left, right)

    panel_count = ceildiv(extent(column), panel_vectors(extent(column), dot, planner.isa) * dot.columns)
    if not isinstance(left, Load) or not _reads_in_place(left, loops, neighbours, panel_count):
        rows = sorted(left.loops.difference(loops, neighbours))
        left = copied(planner, left, [*rows, *(v for v in loops if v in left.free), *neighbours], location)
    first = moved(left, dict.fromkeys(neighbours, 0))
    loops.sort(key=lambda variable: -iteration.stride(first.offset, variable))
    panels = pack(planner, Narrow(right, stored), dot, loops, column, location, neighbours)
    merged, (merged_first,) = iteration.merge(loops, [first])
    return Product(tuple(merged), column, as_load(merged_first), panels)


def pack(
    planner: Planner,
    operand: Narrow,
    dot: Dot,
    depth: Sequence[Symbol],
    column: Symbol,
    location: str,
    neighbours: Sequence[Symbol] = (),
) -> Panels:
    vectors = panel_vectors(extent(column), dot, planner.isa)
    # Batches that share an operand, as a group of attention heads does, share its panels.
    batches = sorted(operand.expr.loops.difference(depth, neighbours, [column]))
    digits, joined = iteration.split(batches, iteration.formulas_in(operand.expr))
    right = rewrite(operand.expr, values=joined)
    batch = [digit for digit in digits if digit in right.loops]
    lane = loop_variable(vectors * dot.columns)
    panel = loop_variable(ceildiv(extent(column), extent(lane)))
    variables = [*batch, panel, *depth, lane, *neighbours]
    shape = [extent(variable) for variable in variables]

    def element(i: Sequence[Size]) -> Expr:
        values = dict(zip(variables, i, strict=True))
        return _or_zero(right, column, values[panel] * extent(lane) + values[lane], extent(lane), values)

    def make() -> Node:
        packed = define_dense(shape, location, element)
        add_loops(planner, packed, "pack", may_alias=not packed.frozen)
        return packed

    key = element([loop_variable(size, f"p{dim}").formula for dim, size in enumerate(shape)]), tuple(shape)
    places = iteration.digits_of(joined)
    first = place_of(planner.once(key, make), [places[v] if v in batch else 0 for v in variables])
    return Panels(first, operand.dtype, dot, vectors)


def _converted(planner: Planner, operand: Narrow, dtype: DType, location: str) -> Expr:
    """Converts a whole tensor where each element is read at least once, which spares a convolution its im2col."""
    load, value = operand.expr, operand.to(dtype)
    if value is load or not isinstance(load, Load):
        return value
    source = source_of(load)
    if estimate(source.numel) > estimate(product(map(extent, load.loops))):
        return value

    def make() -> Node:
        copy = define(source.shape, location, lambda i: operand._replace(expr=source.load(i)).to(dtype))
        add_loops(planner, copy, "copy")
        return copy

    return planner.once((source, operand.dtype, dtype), make).load(load.indices)


def _in_groups(loops: Sequence[Symbol], neighbour: Symbol, left: Expr, right: Expr) -> tuple[list[Symbol], list[Expr]]:
    """The loop along which `left` lies closest takes a group of neighbours at each step. Zeros fill the last group."""
    offsets = [load.offset for load in loads(left)] or [0]
    divided = min(reversed(loops), key=lambda variable: iteration.stride(offsets[0], variable) or math.inf)
    group = loop_variable(ceildiv(extent(divided), extent(neighbour)))
    position = group.formula * extent(neighbour) + neighbour.formula
    operands = [_or_zero(operand, divided, position, extent(neighbour), {}) for operand in (left, right)]
    return [*(variable for variable in loops if variable != divided), group], operands


def _or_zero(value: Expr, variable: Symbol, position: Size, unit: Size, others: dict[Symbol, Size]) -> Expr:
    """`value` at `position`, which runs on to the next multiple of `unit` past the variable's end."""
    inside = holds(0 if extent(variable) % unit == 0 else extent(variable) - 1 - position)
    return when(inside, rewrite(value, values={**others, variable: position}), constant(0, value.dtype))


def _reads_in_place(left: Load, loops: Sequence[Symbol], neighbours: Sequence[Symbol], panels: Size) -> bool:
    steps = [coefficient(left.offset, variable) for variable in loops]
    if left.is_gather or any(step is None or loop_symbols(step) for step in steps):
        return False
    if neighbours:
        return coefficient(left.offset, neighbours[0]) == 1
    # Not if each step along a long depth takes a new line: for many panels, or in the same few sets of the cache.
    stride = min(iteration.stride(left.offset, variable) for variable in loops) * left.dtype.itemsize
    is_long = estimate(product(map(extent, loops))) >= _LONG_DEPTH
    return not is_long or (stride < _PAGE // 2 and (stride <= CACHE_LINE or estimate(panels) < _MANY_PANELS))
