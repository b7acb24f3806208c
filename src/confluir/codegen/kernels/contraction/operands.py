"""Picks the instruction for two operands, and brings each into the form that it reads."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from confluir.codegen.graph import iteration
from confluir.codegen.graph.expr import Expr, Given, Load, loads
from confluir.codegen.graph.folding import apply, constant
from confluir.codegen.graph.layout import flatten
from confluir.codegen.graph.levels import MIN_SHARING, as_int32, minus
from confluir.codegen.graph.narrow_weights import code_bits
from confluir.codegen.graph.nodes import Node, define, reads_only_weights, source_of
from confluir.codegen.graph.ops import Op
from confluir.codegen.graph.ranges import tightest_range
from confluir.codegen.graph.rewriting import as_load, moved, rewrite
from confluir.codegen.graph.widening import Narrow, narrowest
from confluir.codegen.isa import Dot
from confluir.codegen.kernels.contraction.kernel import CODE, Product
from confluir.codegen.kernels.contraction.packing import or_zero, pack, stored_once, with_parameters_in_panels
from confluir.codegen.kernels.contraction.tile import panel_vectors
from confluir.codegen.kernels.family import Planner
from confluir.codegen.kernels.loops.build import add_loops, copied
from confluir.dtypes import DType, float16, int32, lookup, uint8, uint16
from confluir.formula import Size, Symbol, ceildiv, coefficient, estimate, extent, loop_symbols, loop_variable, product
from confluir.runtime.abi import CACHE_LINE

_PAGE = 4096
_LONG_DEPTH = 256
_MANY_PANELS = 12


def build_product(
    planner: Planner, left: Expr, right: Expr, depth: Sequence[Symbol], column: Symbol, location: str
) -> Product:
    narrow_left, narrow_right = narrowest(left), narrowest(right)
    dot = planner.isa.best_dot(narrow_left.dtype, narrow_right.dtype, left.dtype)
    # Weights stay as narrow as they are stored, unless widening them in registers takes many instructions.
    stays_narrow = reads_only_weights(right) and (narrow_right.dtype is not float16 or planner.isa.converts_f16)
    stored = narrow_right.dtype if stays_narrow else dot.right
    left = _widened(planner, narrow_left, dot.left, location)
    return arrange(planner, left, Narrow(narrow_right.to(stored), stored), dot, [], depth, column, location)


def build_expanded_product(
    planner: Planner, left: Expr, right: Expr, codes: Load, depth: Sequence[Symbol], column: Symbol, location: str
) -> Product | None:
    """The panels hold `codes`, and the kernel computes `right` from them. None if its other operands are too large."""
    bits = code_bits(codes)
    code: Expr = Given(codes.dtype, CODE, (column.formula,))
    stored = Narrow(codes, codes.dtype)
    if codes.dtype.is_integer and bits < codes.dtype.bits:
        low = int(tightest_range(codes).low)
        stored = Narrow(shifted(stored, low, uint16 if bits > 8 else uint8), uint16 if bits > 8 else uint8)
        whole = apply(Op.ADDI, int32, Given(int32, CODE, (column.formula,)), constant(low, int32))
        code = apply(Op.EXTSI if codes.dtype.bits > 32 else Op.TRUNCI, codes.dtype, whole)
    expansion = rewrite(right, expansions={codes: code})
    loops, values = iteration.split(depth, iteration.formulas_in(expansion))
    expansion, stored = rewrite(expansion, values=values), stored._replace(expr=rewrite(stored.expr, values=values))
    outer, inner = [v for v in loops if v in expansion.free], [v for v in loops if v not in expansion.free]
    if estimate(product(map(extent, inner))) < MIN_SHARING:
        return None
    dot = planner.isa.best_dot(left.dtype, left.dtype, left.dtype)
    left = rewrite(_widened(planner, narrowest(left), dot.left, location), values=values)
    matmul = arrange(planner, left, stored, dot, outer, inner, column, location, per_byte=max(8 // bits, 1))
    matmul = replace(matmul, panels=replace(matmul.panels, expansion=expansion))
    return with_parameters_in_panels(planner, matmul, location)


def arrange(
    planner: Planner,
    left: Expr,
    right: Narrow,
    dot: Dot,
    outer: Sequence[Symbol],
    depth: Sequence[Symbol],
    column: Symbol,
    location: str,
    per_byte: int = 1,
) -> Product:
    """`left` is read in place, in any layout, as long as each row's elements lie at the same distances.

    The `outer` loops of the sum stay as they are. Those of `depth` are split, ordered and merged inside them.
    """
    if dot.depth * per_byte > 1 and isinstance(left, Load):
        left, right, depth = _with_neighbours_together(planner, left, right, depth, dot.depth * per_byte, location)
    left = flatten(left)
    loops, values = iteration.split(depth, iteration.formulas_in(left))
    left, packed = rewrite(left, values=values), rewrite(right.expr, values=values)
    neighbours = [loop_variable(dot.depth * per_byte)] if dot.depth * per_byte > 1 else []
    if neighbours:
        loops, (left, packed) = _in_groups(loops, neighbours[0], left, packed)

    vectors = panel_vectors(extent(column), dot, planner.isa, of_weights=reads_only_weights(packed))
    panel_count = ceildiv(extent(column), vectors * dot.columns)
    if not isinstance(left, Load) or not _reads_in_place(left, [*outer, *loops], neighbours, panel_count):
        rows = sorted(left.loops.difference(outer, loops, neighbours))
        left = copied(planner, left, [*rows, *(v for v in (*outer, *loops) if v in left.free), *neighbours], location)
    first = moved(left, dict.fromkeys(neighbours, 0))
    loops.sort(key=lambda variable: -iteration.stride(first.offset, variable))
    panels = pack(planner, right._replace(expr=packed), dot, [*outer, *loops], column, location, neighbours, per_byte)
    merged, (merged_first,) = iteration.merge(loops, [first])
    return Product((*outer, *merged), column, as_load(merged_first), panels)


def shifted(values: Narrow, shift: int, dtype: DType) -> Expr:
    """`values - shift`, which has to fit in `dtype`."""
    if shift == 0 and values.dtype.bits <= dtype.bits:
        return values.to(dtype)
    return apply(Op.TRUNCI, lookup(dtype.signless), minus(as_int32(values), constant(shift, int32)))


def converted(planner: Planner, operand: Expr, convert: Callable[[Expr], Expr], location: str) -> Expr:
    """Converts a whole tensor where each element is read at least once, which spares a convolution its im2col."""
    value = convert(operand)
    if value is operand or not isinstance(operand, Load):
        return value
    source = source_of(operand)
    if estimate(source.numel) > estimate(product(map(extent, operand.loops))):
        return value

    def make() -> Node:
        copy = define(source.shape, location, lambda i: convert(source.load(i)))
        add_loops(planner, copy, "copy")
        return copy

    return planner.once(convert(source.load([0] * len(source.shape))), make).load(operand.indices)


def _widened(planner: Planner, operand: Narrow, dtype: DType, location: str) -> Expr:
    return converted(planner, operand.expr, lambda x: operand._replace(expr=x).to(dtype), location)


def _with_neighbours_together(
    planner: Planner, left: Load, right: Narrow, depth: Sequence[Symbol], unit: int, location: str
) -> tuple[Load, Narrow, Sequence[Symbol]]:
    """Copies an image so that its channels come last and fill whole steps, unless they do. Windows would repeat it."""
    source, offset = source_of(left), as_load(flatten(left)).offset
    sizes = dict(zip(left.indices, source.shape, strict=False))
    whole = [variable for variable in depth if sizes.get(variable.formula) == extent(variable)]
    if left.is_flat or not whole or estimate(source.numel) >= estimate(product(map(extent, left.loops))):
        return left, right, depth
    if any(coefficient(offset, variable) == 1 and extent(variable) % unit == 0 for variable in depth):
        return left, right, depth
    channel = max(whole, key=lambda variable: estimate(extent(variable)))
    dim, padded = left.indices.index(channel.formula), loop_variable(ceildiv(extent(channel), unit) * unit)

    def element(i: Sequence[Size]) -> Expr:
        return or_zero(source.load([*i[:dim], channel.formula, *i[dim:-1]]), channel, i[-1], unit, {})

    shape = [*source.shape[:dim], *source.shape[dim + 1 :], extent(padded)]
    copy = stored_once(planner, shape, element, "copy", location)
    left = moved(copy.load([*left.indices[:dim], *left.indices[dim + 1 :], padded.formula]), {channel: padded.formula})
    right = right._replace(expr=or_zero(right.expr, channel, padded.formula, unit, {}))
    return left, right, [padded if variable == channel else variable for variable in depth]


def _in_groups(loops: Sequence[Symbol], neighbour: Symbol, left: Expr, right: Expr) -> tuple[list[Symbol], list[Expr]]:
    """The loop along which `left` lies closest takes a group of neighbours at each step. Zeros fill the last group."""
    offsets = [load.offset for load in loads(left)] or [0]
    divided = min(reversed(loops), key=lambda variable: iteration.stride(offsets[0], variable) or math.inf)
    group = loop_variable(ceildiv(extent(divided), extent(neighbour)))
    position = group.formula * extent(neighbour) + neighbour.formula
    operands = [or_zero(operand, divided, position, extent(neighbour), {}) for operand in (left, right)]
    return [*(variable for variable in loops if variable != divided), group], operands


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
