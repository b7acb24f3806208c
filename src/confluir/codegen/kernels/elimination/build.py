"""Makes the step of an elimination."""

from confluir.codegen.graph.expr import Expr, Load
from confluir.codegen.graph.layout import place_of, strides_in_order
from confluir.codegen.graph.neighbours import Neighbours
from confluir.codegen.graph.nodes import Node
from confluir.codegen.graph.producers import Elimination
from confluir.codegen.graph.rewriting import variables_of
from confluir.codegen.graph.widening import narrowest
from confluir.codegen.isa import Isa
from confluir.codegen.kernels.elimination.kernel import EliminationKernel, Terms
from confluir.codegen.kernels.family import Match, Planner
from confluir.codegen.kernels.ordered import absorbable, element_of
from confluir.codegen.kernels.steps import describe, make_step
from confluir.formula import Size, extent, loop_variable


def match(node: Node, graph: Neighbours, isa: Isa) -> Match[Elimination] | None:
    if not isinstance(node.producer, Elimination):
        return None
    return Match(node.producer, tuple(filter(_is_view, absorbable(node.producer.inputs))))


def _is_view(node: Node) -> bool:
    """Anything else is computed beforehand, since some elements are read many times and others never."""
    return node.expr is not None and isinstance(stored := narrowest(node.expr).expr, Load) and not stored.is_gather


def build(elimination: Elimination, planner: Planner) -> None:
    (matrix, *triangle), (output,), method = elimination.inputs, elimination.outputs, elimination.method
    *batch_dims, down, across = range(len(output.shape))
    order = (across, down) if method == "cholesky" else (down, across)
    output.strides = strides_in_order(output.shape, [*batch_dims, *order])
    outer = output.index[:-2]
    row, earlier, column = map(loop_variable, (matrix.shape[-2], *matrix.shape[-2:]))
    i, j, k = (0 if extent(variable) == 1 else variable.formula for variable in (row, column, earlier))

    def read(node: Node, *index: Size) -> Expr:
        return element_of(node, [*outer, *index])

    def place(*index: Size) -> Load:
        return place_of(output, [*outer, *index])

    loops = tuple(variables_of(outer)), row, column
    if method == "lu":
        kernel = EliminationKernel(method, *loops, read(matrix, i, j), place(i, j), pivot=place(i, extent(column)))
    elif method == "cholesky":  # its rows are those of the upper factor
        terms = Terms(earlier, place(i, k), place(j, k))
        kernel = EliminationKernel(method, *loops, read(matrix, j, i), place(j, i), terms)
    else:
        if method.endswith("upper"):
            i, k = extent(row) - 1 - i, extent(row) - 1 - k
        terms = Terms(earlier, read(triangle[0], i, k), place(k, j))
        divisor = None if method.startswith("unit") else read(triangle[0], i, i)
        kernel = EliminationKernel("substitution", *loops, read(matrix, i, j), place(i, j), terms, divisor)
    planner.add(make_step(kernel, output, describe(kernel.method, output)))
