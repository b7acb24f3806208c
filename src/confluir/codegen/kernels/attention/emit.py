"""The emitter for attention. A tile of rows goes through both products and the softmax while it is in the cache."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from confluir.codegen.graph.expr import Expr
from confluir.codegen.kernels.attention.match import is_peak, mask_of
from confluir.codegen.kernels.contraction import microkernel
from confluir.codegen.kernels.contraction.emit import emit_epilogue
from confluir.codegen.kernels.loops.emit import coordinates, share
from confluir.codegen.kernels.steps import AttentionKernel, Product
from confluir.codegen.kernels.tiling import AttentionTiling, depth_of, panel_width
from confluir.codegen.llvm import arithmetic, vector_math
from confluir.codegen.llvm.builder import Code, Pointer, Value
from confluir.codegen.llvm.scope import Scope
from confluir.dtypes import bool_, float32, int32
from confluir.formula import ceildiv, estimate, extent

_Span = tuple[Value, Value]


def emit_attention(
    scope: Scope, kernel: AttentionKernel, tiling: AttentionTiling, task: Value, scratch: Pointer
) -> None:
    code, mix, height = scope.code, kernel.mix, tiling.tile_rows
    batch, block = coordinates(scope, task, tiling.grid)
    scope = scope.inner({mix.batch: batch})
    start, end = share(scope, block, tiling.block_rows, extent(mix.row))
    row_length, sums_width = scope.size(tiling.row_length), panel_width(mix.product, code.isa)
    weights = scratch.of(mix.product.panels.dtype)
    sums = weights + row_length * height
    scales = sums + sums_width * height

    def run_tile(first: Value) -> None:
        at, count = scope.inner(), (end - first).minimum(height)
        numbers = [first + (count - 1).minimum(row) for row in range(height)]  # spare ones repeat the last
        seen = _keys_seen(at, kernel, numbers, row_length)

        def score(rows: list[Value]) -> None:
            item, inner = kernel.scores, at.inner()
            width, starts = panel_width(item, code.isa), microkernel.row_starts(inner, item, mix.row, rows)
            panels, depth = inner.address(item.panels), inner.size(depth_of(item))

            def one_panel(column: Value) -> None:
                totals = microkernel.multiply(
                    inner, item, starts, microkernel.row_strides(item), panels + column * depth
                )
                microkernel.spill(totals, weights + column, row_length)

            code.loop(0, row_length if seen is None else seen[1], width, one_panel)

        def mix_panel(number: Value) -> None:
            inner = at.inner()
            panel = inner.address(mix.product.panels) + number * inner.size(depth_of(mix.product) * sums_width)

            def multiply(rows: list[Value]) -> None:
                starts = [weights + (row - first) * row_length for row in rows]
                totals = microkernel.multiply(inner, mix.product, starts, [1], panel, seen)
                microkernel.spill(totals, sums, sums_width)

            microkernel.for_each_height(inner, extent(mix.row), height, first, count, multiply)
            if seen is not None:
                _add_unseen(inner, mix.product, panel, seen[1], sums, count)
            emit_epilogue(inner, mix, sums, first, count, number, lambda total, row: total * (scales + row).load())

        microkernel.for_each_height(at, extent(mix.row), height, first, count, score)
        # All rows at once, so that their chains of dependent operations overlap.
        rows, starts = [at.inner({mix.row: n}) for n in numbers], [weights + row_length * row for row in range(height)]
        for row, scale in enumerate(_softmax(at, kernel, rows, starts, seen)):
            (scales + row).store(scale)
        if kernel.clears_nan:
            code.loop(
                0, count, 1, lambda row: _clear_if_nan(code, scales + row, weights + row_length * row, row_length)
            )
        code.loop(0, at.size(ceildiv(extent(mix.product.column), sums_width)), 1, mix_panel)

    code.loop(start, end, height, run_tile)


def _keys_seen(scope: Scope, kernel: AttentionKernel, rows: Sequence[Value], padded: Value) -> _Span | None:
    """All but the last panels of keys that the mask hides from every row; None if it never pays to look."""
    code, position, dtype = scope.code, kernel.scores.column, kernel.scores.panels.dtype
    width, lanes, keys = panel_width(kernel.scores, code.isa), code.isa.lanes(dtype), scope.size(extent(position))
    mask = mask_of(kernel.score, kernel.shift)
    if mask is None or dtype is not float32 or estimate(extent(position)) <= width:
        return None
    condition, hides = mask

    def look(at: Scope, is_seen: Value) -> list[Value]:
        assert at.lanes is not None
        for row in rows if kernel.mix.row in condition.free else rows[:1]:
            holds = at.inner({kernel.mix.row: row}).value(condition).spread(lanes)
            shows = ~holds if hides else holds
            is_seen |= shows if at.lanes.mask is None else shows & at.lanes.mask
        return [is_seen]

    def drop_panel(end: Value) -> list[Value]:
        def is_hidden() -> list[Value]:
            span = end - width, end.minimum(keys)
            return [~scope.each(position, look, [code.constant(0, bool_, lanes)], width=lanes, span=span)[0].any()]

        # The first panel stays, so that a row which is hidden whole comes out as its softmax has it.
        (drops,) = code.branch(end > width, is_hidden, lambda: [code.constant(0, bool_)], [(bool_, 0)])
        return [drops, drops.select(end - width, end)]

    return code.word(0), code.repeat(drop_panel, [padded])[0].minimum(keys)


def _add_unseen(scope: Scope, item: Product, panel: Pointer, first: Value, sums: Pointer, rows: Value) -> None:
    """The values of hidden keys have a weight of zero, which still makes NaN of one that is not finite."""
    code, width = scope.code, panel_width(item, scope.code.isa)

    def probe(key: Value, so_far: Value) -> list[Value]:
        values = (panel + key * width).load(width)
        return [so_far | (values - values).convert("bitcast", int32)]

    def add(row: Value) -> None:
        place = sums + row * width
        place.store(place.load(width) + products.convert("bitcast", float32))

    (products,) = code.loop(first, scope.size(depth_of(item)), 1, probe, [code.constant(0, int32, width)])
    code.branch((products != 0).any(), lambda: code.loop(0, rows, 1, add))


def _softmax(
    scope: Scope, kernel: AttentionKernel, rows: Sequence[Scope], starts: Sequence[Pointer], span: _Span | None
) -> list[Value]:
    """Replace rows of products by the exponentials of their scores, and return the factors that normalize them."""
    code, position, dtype = scope.code, kernel.scores.column, starts[0].dtype
    lanes = code.isa.lanes(dtype)
    is_bounded = dtype is float32 and is_peak(kernel.shift)
    exp = vector_math.exp_of_nonpositive if is_bounded else partial(arithmetic.operate, "math.exp", dtype)
    for row in rows:
        row.hoist(kernel.score)

    def score(at: Scope, row: Scope, start: Pointer, peak: Value) -> Value:
        place, element = start + at.bound[position], row.inner({position: at.bound[position]}, at.lanes)
        element.given["product"] = lambda _: place.load(lanes)
        value = element.value(kernel.score).spread(lanes)
        if at.lanes is not None and at.lanes.mask is not None:
            value = at.lanes.mask.select(value, -math.inf)
        place.store(value)
        return peak.maximum(value)  # a NaN is passed over here, but reaches the total

    def exponentiate(at: Scope, shift: Value, start: Pointer, total: Value) -> Value:
        place = start + at.bound[position]
        weight = exp(place.load(lanes) - shift)
        place.store(weight)
        return total + weight

    def sweep(step: Callable[..., Value], operands: Sequence[object], start: float) -> list[Value]:
        def all_rows(at: Scope, *so_far: Value) -> list[Value]:
            return [step(at, *row) for row in zip(operands, starts, so_far, strict=True)]

        return scope.each(position, all_rows, [code.constant(start, dtype, lanes)] * len(rows), width=lanes, span=span)

    shifts = [_function_of(scope, kernel.shift, peak.fold(Value.maximum)) for peak in sweep(score, rows, -math.inf)]
    return [_function_of(scope, kernel.scale, total.fold(Value.__add__)) for total in sweep(exponentiate, shifts, 0)]


def _clear_if_nan(code: Code, scale: Pointer, weights: Pointer, length: Value) -> None:
    def clear() -> None:
        zero = code.constant(0, scale.dtype)
        scale.store(zero)
        code.loop(0, length, 1, lambda position: (weights + position).store(zero))

    factor = scale.load()
    code.branch(factor != factor, clear)


def _function_of(scope: Scope, expr: Expr, statistic: Value) -> Value:
    scope = scope.inner()
    scope.given["statistic"] = lambda _: statistic
    return scope.value(expr)
