"""Chooses the order of a tensor's dimensions in memory, and the loops that fill it."""

import operator
from collections.abc import Sequence
from dataclasses import replace

from confluir.codegen.graph import iteration
from confluir.codegen.graph.contractions import offset_of, strides_in_order
from confluir.codegen.graph.expr import Access, Expr, Reduction, loads, walk
from confluir.codegen.graph.nodes import Node, is_expensive
from confluir.codegen.graph.rewriting import rewrite
from confluir.codegen.kernels.steps import LoopKernel
from confluir.formula import Size, Symbol, coefficient, estimate, extent, loop_symbols, product

_SHORT_LOOP = 8
_SHORT_STRIDE = 4
_STREAMED_BYTES, _STREAMED_RUN = 12 << 20, 256


def flatten(root: Expr) -> Expr:
    """Give every load one offset, according to its buffer's layout."""

    def flat(expr: Expr) -> Expr:
        if expr.op != "load" or expr.detail.is_flat:
            return expr
        node, index, _ = expr.detail
        index = index if node.frame is None else tuple(map(operator.add, index, node.frame[1]))
        return Expr("load", expr.dtype, detail=Access(node, (offset_of(index, node.strides),), is_flat=True))

    return rewrite(root, flat)


def offset(load: Expr) -> Size:
    return load.detail.indices[0]


def loop_kernel(node: Node) -> LoopKernel:
    """Also lays `node` out, like the largest tensor that it reads, so that a layout carries on through a network."""
    assert node.expr is not None
    value = flatten(node.expr)
    if node.strides is None:
        node.strides = strides_in_order(node.stored_shape, _dimension_order(node, _largest_load(value)))
    destination = flatten(node.load(node.index))
    if node.is_store:
        destination = next((part.args[1] for part in walk(value) if part.op == "kept"), destination)
        value = value.args[0] if value.op == "kept" else value

    rows = [variable for variable in node.variables if variable in node.rows]
    groups = []
    for group in filter(None, (rows, [variable for variable in node.variables if variable not in rows])):
        loops, values = iteration.split(group, iteration.formulas_in(value))
        destination, value = rewrite(destination, values=values), rewrite(value, values=values)
        loops.sort(key=lambda variable: -iteration.stride(offset(destination), variable))
        loops, (destination, value) = iteration.merge(loops, [destination, value])
        groups.append(loops)
    value = rewrite(value, _tidy_reduction)
    loops = [variable for group in groups for variable in group]
    kernel = LoopKernel(tuple(loops), len(groups[0]) if groups else 0, _vector_loop(loops, value), destination, value)
    if any(part.op == "atomic" for part in walk(value)):
        return replace(kernel, vector=None)
    if node.is_store and node.expr.op != "kept":
        return replace(kernel, stores=False)
    kernel = _keeping_terms(kernel) if any(part.op == "reduce" for part in walk(value)) else _in_tiles(kernel)
    return replace(kernel, streams=_streams(kernel))


def _streams(kernel: LoopKernel) -> bool:
    """Between large tensors of the caller's, reading each line before overwriting it is a third of the traffic."""

    def is_large(load: Expr) -> bool:
        node = load.detail.buffer
        return node.slot is not None and not node.frozen and estimate(node.nbytes) >= _STREAMED_BYTES

    lanes, sources = kernel.vector, loads(kernel.value)
    if lanes is None or lanes != kernel.loops[-1] or kernel.crosswise or estimate(extent(lanes)) < _STREAMED_RUN:
        return False
    is_reread = any(load.detail.buffer is kernel.destination.detail.buffer for load in sources)
    is_contiguous = coefficient(offset(kernel.destination), lanes) == 1
    return is_contiguous and not is_reread and is_large(kernel.destination) and any(map(is_large, sources))


def _keeping_terms(kernel: LoopKernel) -> LoopKernel:
    """Where a row's sum and its results share a costly term, as in softmax, the sum leaves it in the destination."""
    if len(kernel.loops) != kernel.shared + 1 or any(part.op == "when" for part in walk(kernel.value)):
        return kernel
    column, parts = kernel.loops[-1], set(walk(kernel.value))
    for total in (part for part in walk(kernel.value) if part.op == "reduce" and part.loops == set(kernel.loops[:-1])):
        (own, *others), term = total.detail.variables, total.args[0]
        if others or own.high != column.high or term.dtype is not kernel.destination.dtype or not is_expensive(term):
            continue
        if (shared := rewrite(term, values={own: column.formula})) in parts and column in shared.free:
            kept = Expr("kept", term.dtype, (term, rewrite(kernel.destination, values={column: own.formula})))
            changes = {shared: kernel.destination, total: Expr("reduce", total.dtype, (kept,), total.detail)}
            return replace(kernel, value=rewrite(kernel.value, expansions=changes))
    return kernel


def _in_tiles(kernel: LoopKernel) -> LoopKernel:
    """Finds what is read across the direction of writing, to be transposed in registers and not gathered."""
    along = kernel.vector
    if along is None or along != kernel.loops[-1] or any(part.op == "check" for part in walk(kernel.value)):
        return kernel
    for across in reversed(kernel.loops[:-1]):
        planar = [load for load in loads(kernel.value) if {across, along} <= load.free]
        crosswise = [load for load in planar if coefficient(offset(load), across) == 1 and not load.children]
        crosswise = [load for load in crosswise if iteration.stride(offset(load), along) > _SHORT_STRIDE]
        if not crosswise or estimate(extent(across)) < _SHORT_LOOP:
            continue
        if any(part.op == "when" for part in walk(kernel.value)):
            # A load cannot leave its condition behind, so it is all or nothing.
            crosswise = [kernel.value] if crosswise == planar else []
        if crosswise and all(part.dtype.bits > 1 for part in crosswise):
            loops = (*(v for v in kernel.loops[:-1] if v != across), across, along)
            return replace(kernel, loops=loops, shared=len(loops) - 1, crosswise=tuple(crosswise))
    return kernel


def _largest_load(value: Expr) -> Expr | None:
    def weight(load: Expr) -> tuple[int, bool]:
        return estimate(product(map(extent, load.loops))), not load.detail.buffer.frozen

    return max(loads(value), key=weight, default=None)


def _dimension_order(node: Node, model: Expr | None) -> list[int]:
    """Dimensions that `model` reads take each other's places, in its order; the others stay put."""
    dims = range(len(node.shape))
    if model is None:
        return list(dims)
    strides = {dim: iteration.stride(offset(model), v) for dim in dims for v in loop_symbols(node.index[dim])}
    read = iter(sorted((dim for dim in strides if strides[dim]), key=lambda dim: -strides[dim]))
    return [next(read) if strides.get(dim) else dim for dim in dims]


def _tidy_reduction(expr: Expr) -> Expr:
    if expr.op != "reduce":
        return expr
    loops, values = iteration.split(expr.detail.variables, iteration.formulas_in(expr.args[0]))
    body = rewrite(expr.args[0], values=values)
    if model := _largest_load(body):
        loops.sort(key=lambda variable: -iteration.stride(offset(model), variable))
    loops, (body,) = iteration.merge(loops, [body])
    return Expr("reduce", expr.dtype, (body,), Reduction(expr.detail.combine, tuple(loops)))


def _vector_loop(loops: Sequence[Symbol], value: Expr) -> Symbol | None:
    """The loop whose iterations become lanes; none, if a reduction inside them all is better off with the lanes."""
    if not loops:
        return None
    reductions = [part for part in walk(value) if part.op == "reduce"]
    for reduction in reductions:
        model, inner = _largest_load(reduction), reduction.detail.variables[-1]
        if model is None:
            continue
        if coefficient(offset(model), inner) == 1 and estimate(extent(inner)) >= _SHORT_LOOP:
            if loops[-1] in reduction.free:
                return None
        elif contiguous := [v for v in loops if coefficient(offset(model), v) == 1]:
            return contiguous[0]
    longest = max(loops[-2:], key=lambda variable: estimate(extent(variable)))
    return longest if estimate(extent(loops[-1])) <= 3 and not reductions else loops[-1]
