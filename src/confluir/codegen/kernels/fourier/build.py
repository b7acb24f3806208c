"""Makes the steps of a transform.

Rows that are short, or many, each take a lane. A long one is folded into a matrix, whose columns are transformed by one
step and whose rows by another. Where that choice depends on a dynamic size, each call makes it.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torch_mlir.dialects.arith import CmpFPredicate

from confluir.codegen.graph import folding, iteration
from confluir.codegen.graph.expr import Expr, Load, Reduce, loads
from confluir.codegen.graph.layout import offset_of, place_of, strides_in_order
from confluir.codegen.graph.neighbours import Neighbours
from confluir.codegen.graph.nodes import Node, define_dense
from confluir.codegen.graph.ops import Op
from confluir.codegen.graph.producers import Fourier
from confluir.codegen.graph.rewriting import as_load, moved, rewrite, variables_of
from confluir.codegen.isa import Isa
from confluir.codegen.kernels.conditional import only_if
from confluir.codegen.kernels.family import Match, Planner
from confluir.codegen.kernels.fourier.kernel import HEIGHT, WIDTH, FourierKernel, RootTable
from confluir.codegen.kernels.loops.build import add_loops, copied
from confluir.codegen.kernels.ordered import absorbable, element_of
from confluir.codegen.kernels.steps import describe, make_step
from confluir.formula import (
    Size,
    Symbol,
    ceildiv,
    estimate,
    extent,
    is_nonnegative,
    linearize,
    loop_symbols,
    loop_variable,
    maximum,
    minimum,
    product,
)
from confluir.lowering.linalg.kernel_calls import PRIMES

_SHORT = 256
_LONGEST_IN_LANES = 4096  # beyond that the planes outgrow the second cache
_GREATEST_HEIGHT, _USUAL_WIDTH = 256, 64
_TASK_ELEMENTS = 1 << 12


class _Found(NamedTuple):
    fourier: Fourier
    strides: tuple[Size, ...]


def match(node: Node, graph: Neighbours, isa: Isa) -> Match[_Found] | None:
    if not isinstance(node.producer, Fourier):
        return None
    strides = strides_in_order(node.shape, [*_order_of_reader(node, graph), len(node.shape) - 1])
    return Match(_Found(node.producer, strides), absorbable(node.producer.inputs[:-2]))


def _order_of_reader(node: Node, graph: Neighbours) -> Sequence[int]:
    """The sums can be stored in any order, so they follow a reader whose own layout is fixed."""
    dims = range(len(node.shape) - 1)
    for reader in sorted(graph.readers[node], key=lambda reader: reader.serial):
        if reader.expr is not None and reader.strides is not None:
            index = next(load.indices for load in loads(reader.expr) if load.buffer is node)
            offset = offset_of(reader.index, reader.strides)
            strides = [[iteration.stride(offset, variable) for variable in loop_symbols(index[dim])] for dim in dims]
            return sorted(dims, key=lambda dim: (bool(strides[dim]), -min(strides[dim], default=0)))
    return dims


def build(found: _Found, planner: Planner) -> None:
    (output,) = found.fourier.outputs
    output.strides, width = found.strides, planner.isa.lanes(output.dtype)
    whole = _of_whole_rows(found.fourier, width)
    length = whole.length
    in_lanes = maximum(_SHORT - length, minimum(extent(whole.across) - width // 2, _LONGEST_IN_LANES - length))
    if extent(whole.across) == 1 and not isinstance(length, int):
        in_lanes = -1  # a short row gains too little to pay for the code

    info = describe("fourier", output)
    if not is_nonnegative(-1 - in_lanes):
        only_if(planner, in_lanes).add(make_step(_paired(whole) if length % 2 == 0 else _padded(whole), output, info))
    if not is_nonnegative(in_lanes):
        size, planner = product(map(extent, (*whole.rows, whole.across))) * length * 2, only_if(planner, -1 - in_lanes)
        matrix = Node((size,), output.dtype, output.location, frozen=output.frozen, strides=(1,))
        columns, rows = _folded(_around_means(_padded(whole), planner, output.location), matrix, planner)
        planner.add(make_step(columns, matrix, info))
        planner.add(make_step(rows, output, info))


def _of_whole_rows(fourier: Fourier, width: int) -> FourierKernel:
    (*parts, cosines, sines), (output,), dim, length = fourier.inputs, fourier.outputs, fourier.dim, fourier.length
    along, bin_ = loop_variable(parts[0].shape[dim]), loop_variable(output.shape[dim])
    before, after = output.index[:dim], output.index[dim + 1 : -1]
    destination = place_of(output, [*before, bin_.formula, *after, 0])
    terms = [element_of(part, [*before, 0 if extent(along) == 1 else along.formula, *after]) for part in parts]
    rows = sorted(variables_of([*before, *after]), key=lambda variable: -iteration.stride(destination.offset, variable))
    rows, (place, *terms) = iteration.merge(rows, [destination, *terms])
    across = max(reversed(rows), key=lambda variable: min(estimate(extent(variable)), 2 * width), default=None)
    across = across or loop_variable(1)
    vectors = ceildiv(extent(across), width)
    first_cosine, first_sine = (place_of(table, [0] * len(table.shape)) for table in (cosines, sines))
    kernel = FourierKernel(
        tuple(variable for variable in rows if variable != across),
        across,
        along,
        bin_,
        tuple(terms),
        as_load(place),
        int(output.shape[-1]),
        length,
        minimum(length, _LONGEST_IN_LANES),
        RootTable(first_cosine, first_sine, length, fourier.sign),
        minimum(ceildiv(vectors * width * length, _TASK_ELEMENTS), vectors),
        folding.index(extent(across)),
        centres=output.shape[-1] == 2,
    )
    if len(parts) == 2:
        return kernel
    return replace(kernel, real_sums=(0, length // 2), is_real=folding.holds(-(2 * bin_.formula % length)))


def _paired(kernel: FourierKernel) -> FourierKernel:
    """Half the work for an even length, if the terms or the sums are real."""
    halved = replace(kernel, length=kernel.length // 2, longest=kernel.longest // 2)
    if kernel.parts == 1:
        return replace(halved, paired="sums")
    if len(kernel.terms) == 1 and is_nonnegative(halved.length + 1 - extent(kernel.bin)):
        return replace(halved, paired="terms")
    return _padded(kernel)


def _padded(kernel: FourierKernel) -> FourierKernel:
    """With two parts for each term, and a term for each place."""
    along, zero = loop_variable(kernel.length), folding.constant(0, kernel.destination.dtype)
    is_given = folding.holds(extent(kernel.along) - 1 - along.formula)
    terms = [folding.when(is_given, rewrite(term, values={kernel.along: along.formula}), zero) for term in kernel.terms]
    return replace(kernel, along=along, terms=(*terms, zero)[:2])


def _around_means(kernel: FourierKernel, planner: Planner, location: str) -> FourierKernel:
    """No task sees the whole of a folded row, so its mean takes a step of its own."""
    if not kernel.centres:
        return kernel
    dtype, rows = kernel.destination.dtype, [*kernel.rows, kernel.across]
    count, zero = folding.apply(Op.SITOFP, dtype, folding.index(kernel.length)), folding.constant(0, dtype)

    def mean_of(term: Expr) -> Expr:
        mean = folding.apply(Op.DIVF, dtype, Reduce(dtype, Op.ADDF, (kernel.along,), term), count)
        is_finite = folding.compare(CmpFPredicate.OEQ, folding.apply(Op.SUBF, dtype, mean, mean), zero)
        return copied(planner, folding.apply(Op.SELECT, dtype, is_finite, mean, zero), rows, location, "reduction")

    means = [zero if term is zero else mean_of(term) for term in kernel.terms]
    terms = (folding.apply(Op.SUBF, dtype, *pair) for pair in zip(kernel.terms, means, strict=True))
    return replace(kernel, terms=tuple(terms), centres=False, means=tuple(means))


def _folded(whole: FourierKernel, matrix: Node, planner: Planner) -> tuple[FourierKernel, FourierKernel]:
    """Term `j` lies in row `j // width`, and sum `k` comes from row `k % height`."""
    length, rows, kept = whole.length, (*whole.rows, whole.across), extent(whole.bin)
    greatest = minimum(length // _USUAL_WIDTH + _USUAL_WIDTH // 4, _GREATEST_HEIGHT)
    if isinstance(length, int) and isinstance(greatest, int):
        height: Size = next(divisor for divisor in range(greatest, 0, -1) if length % divisor == 0)
        width = widest = length // height
    else:
        height, width = HEIGHT.formula, WIDTH.formula
        # No divisor is more than the largest prime times the one before it.
        widest = minimum(length, PRIMES[-1] * maximum(_USUAL_WIDTH, ceildiv(length, _GREATEST_HEIGHT)))
    start = linearize([0 if extent(v) == 1 else v.formula for v in rows], list(map(extent, rows))) * length

    def cell(row: Symbol, column: Symbol, part: int) -> Load:
        return place_of(matrix, [(start + row.formula * width + column.formula) * 2 + part])

    shared = replace(whole, rows=rows, shares=ceildiv(length, _TASK_ELEMENTS))
    shared = replace(shared, greatest_height=None if isinstance(height, int) else greatest)
    row, column, sum_ = loop_variable(height), loop_variable(width), loop_variable(height)
    columns = replace(
        shared,
        across=column,
        along=row,
        bin=sum_,
        terms=tuple(rewrite(term, values={whole.along: row.formula * width + column.formula}) for term in whole.terms),
        destination=cell(sum_, column, 0),
        parts=2,
        length=height,
        longest=greatest,
        stored_rows=folding.index(width),
        means=(),
        real_sums=(),
        is_real=None,
        twist=_twists(whole.roots, greatest, matrix, planner),
    )
    sum_ = loop_variable(ceildiv(kept, height))
    zero = folding.constant(0, matrix.dtype)
    number = {whole.bin: sum_.formula * height + row.formula}
    return columns, replace(
        shared,
        across=row,
        along=column,
        bin=sum_,
        terms=(cell(row, column, 0), cell(row, column, 1)),
        destination=moved(whole.destination, number),
        length=width,
        longest=widest,
        stored_rows=folding.index(minimum(height, kept - sum_.formula * height)),
        means=tuple(folding.when(folding.holds(-row.formula), mean, zero) for mean in whole.means),
        real_sums=tuple(number // height for number in whole.real_sums),
        is_real=whole.is_real and rewrite(whole.is_real, values=number),
    )


def _twists(roots: RootTable, height: Size, like: Node, planner: Planner) -> Load:
    """The roots `row * lane`, which would otherwise be gathered for each vector."""

    def root(index: tuple[Size, ...]) -> Expr:
        row, part, lane = index
        power = minimum(row * lane, roots.order - 1)
        cosine, sine = (Load(like.dtype, start.buffer, (power,), True) for start in (roots.cosines, roots.sines))
        return folding.when(folding.holds(-part), cosine, sine)

    table = define_dense((height, 2, planner.isa.lanes(like.dtype)), like.location, root)
    add_loops(planner, table)
    return place_of(table, [0, 0, 0])
