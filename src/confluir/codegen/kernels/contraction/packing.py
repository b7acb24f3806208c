"""Lays a right operand out in panels, along with whatever else has a value for each column."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce

from confluir.codegen.graph import iteration
from confluir.codegen.graph.expr import Expr, Load, loads
from confluir.codegen.graph.folding import apply, constant, holds, when
from confluir.codegen.graph.layout import flatten, place_of
from confluir.codegen.graph.nodes import Node, define_dense, reads_only_weights, source_of
from confluir.codegen.graph.ops import Op
from confluir.codegen.graph.rewriting import bound_variables, instantiate, moved, rewrite
from confluir.codegen.graph.widening import Narrow
from confluir.codegen.isa import Dot
from confluir.codegen.kernels.contraction.kernel import Panels, Product
from confluir.codegen.kernels.contraction.tile import panel_vectors
from confluir.codegen.kernels.family import Packed, Planner
from confluir.codegen.kernels.loops.build import add_loops
from confluir.formula import Size, Symbol, ceildiv, extent, loop_variable, minimum


def pack(
    planner: Planner,
    operand: Narrow,
    dot: Dot,
    depth: Sequence[Symbol],
    column: Symbol,
    location: str,
    neighbours: Sequence[Symbol] = (),
    per_byte: int = 1,
) -> Panels:
    """With `per_byte`, the values are small enough for so many to share one, and `neighbours` counts them all."""
    value = operand.expr
    vectors = panel_vectors(extent(column), dot, planner.isa, of_weights=reads_only_weights(value))
    if per_byte > 1:
        value, neighbours = _in_shared_bytes(value, neighbours[0], per_byte)
    place = _panel_and_lane(column, vectors * dot.columns)
    packed = _in_panels(planner, value, depth, column, place, neighbours, location)
    first = moved(packed, dict.fromkeys([*place, *depth, *neighbours], 0))
    return Panels(first, operand.dtype, dot, vectors, unrolled=per_byte, shares_bytes=per_byte > 1)


def with_parameters_in_panels(planner: Planner, matmul: Product, location: str) -> Product:
    """Scales and zero points then lie in the order in which they are read, and fill whole vectors."""
    place = _panel_and_lane(matmul.column, matmul.panels.width)
    # A table for each column stays where it is, so the last panel's spare lanes read the last column's.
    position = {
        matmul.column: minimum(place[0].formula * matmul.panels.width + place[1].formula, extent(matmul.column) - 1)
    }

    def repacked(value: Expr | None) -> Expr | None:
        if value is None:
            return None
        copies = {
            load: _in_panels(
                planner, load, [v for v in matmul.depth if v in load.free], matmul.column, place, (), location
            )
            for load in loads(value)
            if matmul.column in load.free and not load.is_gather
        }
        return flatten(rewrite(value, values=position, expansions=copies))

    panels = replace(matmul.panels, expansion=repacked(matmul.panels.expansion))
    return replace(matmul, panels=panels, scaled=repacked(matmul.scaled), place=place)


def stored_once(
    planner: Planner, shape: Sequence[Size], element: Callable[[Sequence[Size]], Expr], kind: str, location: str
) -> Node:
    """A dense tensor, which all the kernels that ask for the same elements share."""

    def make() -> Node:
        node = define_dense(shape, location, lambda i: instantiate(element(i), {}))
        add_loops(planner, node, kind, may_alias=not node.frozen)
        return node

    key = element([loop_variable(size, f"p{dim}").formula for dim, size in enumerate(shape)])
    names = {v: loop_variable(extent(v), f"r{number}").formula for number, v in enumerate(bound_variables(key))}
    return planner.once((rewrite(key, values=names), tuple(shape)), make)


def or_zero(value: Expr, variable: Symbol, position: Size, unit: Size, others: dict[Symbol, Size]) -> Expr:
    """`value` at `position`, which runs on to the next multiple of `unit` past the variable's end."""
    inside = holds(0 if extent(variable) % unit == 0 else extent(variable) - 1 - position)
    return when(inside, rewrite(value, values={**others, variable: position}), constant(0, value.dtype))


def _panel_and_lane(column: Symbol, width: int) -> tuple[Symbol, Symbol]:
    return loop_variable(ceildiv(extent(column), width)), loop_variable(width)


def _in_panels(
    planner: Planner,
    value: Expr,
    depth: Sequence[Symbol],
    column: Symbol,
    place: tuple[Symbol, Symbol],
    neighbours: Sequence[Symbol],
    location: str,
) -> Load:
    # Batches that share an operand, as a group of attention heads does, share its panels.
    batches = sorted(value.loops.difference(depth, neighbours, [column]))
    digits, joined = iteration.split(batches, iteration.formulas_in(value))
    value, (panel, lane) = rewrite(value, values=joined), place
    batch = [digit for digit in digits if digit in value.loops]
    variables = [*batch, panel, *depth, lane, *neighbours]

    def element(i: Sequence[Size]) -> Expr:
        values = dict(zip(variables, i, strict=True))
        return or_zero(value, column, values[panel] * extent(lane) + values[lane], extent(lane), values)

    packed = stored_once(planner, [extent(variable) for variable in variables], element, "pack", location)
    if packed.frozen and isinstance(value, Load) and not (batch or value.is_flat or value.is_gather):
        # Along a loop that the weight does not depend on, the panels repeat it.
        own = {v: v.formula for v in value.loops} | {panel: column.formula // extent(lane)}
        own[lane] = column.formula % extent(lane)
        planner.packed[source_of(value)] = Packed(value, packed.load([own.get(v, 0) for v in variables]))
    places = iteration.digits_of(joined)
    return place_of(packed, [places[v] if v in batch else v.formula for v in variables])


def _in_shared_bytes(value: Expr, neighbour: Symbol, per_byte: int) -> tuple[Expr, list[Symbol]]:
    """The bytes, and the loop over those of one column and step."""
    byte = loop_variable(extent(neighbour) // per_byte)

    def field(number: int) -> Expr:
        own = rewrite(value, values={neighbour: byte.formula + number * extent(byte)})
        return apply(Op.SHLI, value.dtype, own, constant(number * 8 // per_byte, value.dtype))

    return reduce(partial(apply, Op.ORI, value.dtype), map(field, range(per_byte))), [byte]
