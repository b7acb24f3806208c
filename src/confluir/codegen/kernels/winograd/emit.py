"""Emits a Winograd convolution. A task takes some squares through all three steps in its scratch memory."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from confluir import dtypes
from confluir.codegen.kernels.contraction import microkernel
from confluir.codegen.kernels.contraction.emit import emit_epilogue
from confluir.codegen.kernels.family import Task
from confluir.codegen.kernels.tasks import coordinates, share
from confluir.codegen.kernels.winograd.kernel import WinogradKernel
from confluir.codegen.kernels.winograd.matrices import TAPS, Matrix, matrices
from confluir.codegen.kernels.winograd.tile import WinogradTiling
from confluir.codegen.llvm.builder import Pointer, Value
from confluir.codegen.llvm.scope import Scope
from confluir.formula import ceildiv, estimate, loop_variable, product
from confluir.runtime.abi import CACHE_LINE

# A ratio of 64 between two floats, as a difference of their bits. Up to it, an output errs by about 2e-5 of its peers.
_UNEVEN_BITS = 6 << 23


class _Square(NamedTuple):
    """Where a square's outputs lie, and how many of them are within the image."""

    image: Value
    top: Value
    left: Value
    rows: Value
    columns: Value

    @staticmethod
    def at(scope: Scope, kernel: WinogradKernel, place: list[Value]) -> "_Square":
        squares, side = kernel.squares, kernel.squares.side
        top, left = place[1] * side, place[2] * side
        rows, columns = scope.size(squares.height) - top, scope.size(squares.width) - left
        return _Square(place[0], top, left, rows.minimum(side), columns.minimum(side))


def emit(scope: Scope, kernel: WinogradKernel, tiling: WinogradTiling, task: Task) -> None:
    code, matmul = scope.code, kernel.direct.product
    scope = scope.inner({kernel.direct.batch: code.word(0)})
    block, group = coordinates(scope, task.number, tiling.grid)
    start, end = share(scope, block, tiling.block, product(kernel.squares.grid))
    inputs = task.scratch.of(dtypes.float32)
    sums = inputs + scope.size(tiling.block * tiling.input_length)
    outputs = sums + scope.size(tiling.block * tiling.sums_length)

    def each_square(body: Callable[[Scope, list[Value], Value], None]) -> None:
        grid = kernel.squares.grid
        code.loop(start, end, 1, lambda n: body(scope.inner(), coordinates(scope.inner(), n, grid), n - start))

    def is_uneven(number: Value) -> Pointer:
        return (inputs + ((number + 1) * scope.size(tiling.input_length) - 1)).of(dtypes.int8)

    def begin(at: Scope, place: list[Value], number: Value) -> None:
        _evaluate(at, kernel, place, inputs + number * at.size(tiling.input_length))
        is_uneven(number).store(_is_uneven(at, kernel, _Square.at(at, kernel, place)).convert("extui", dtypes.int8))

    def one_panel(panel: Value) -> None:
        def finish(at: Scope, place: list[Value], number: Value) -> None:
            square, own = _Square.at(at, kernel, place), sums + number * tiling.sums_length
            _finish(at, kernel, square, own, outputs, panel, is_uneven(number).load() != 0)

        _multiply(scope.inner(), kernel, tiling, inputs, sums, end - start, panel)
        each_square(finish)

    each_square(begin)
    code.loop(*share(scope, group, tiling.panels, matmul.panel_count), 1, one_panel)


def _is_uneven(scope: Scope, kernel: WinogradKernel, square: _Square) -> Value:
    """Whether one output's window holds far less than another's, whose rounding errors the transforms would give it."""
    code, squares = scope.code, kernel.squares
    height, width = scope.size(squares.height + TAPS - 1), scope.size(squares.width + TAPS - 1)
    corner = scope.address(kernel.magnitudes) + ((square.image * height + square.top) * width + square.left)

    def one_row(y: Value, *extremes: Value) -> list[Value]:
        def one_window(x: Value, least: Value, most: Value) -> list[Value]:
            pixels = [
                (corner + ((y + down) * width + x + across)).load() for down in range(TAPS) for across in range(TAPS)
            ]
            largest = reduce(Value.maximum, pixels)
            return [least.minimum(largest), most.maximum(largest)]

        return code.loop(0, square.columns, 1, one_window, extremes)

    start = [code.constant(dtypes.int32.highest, dtypes.int32), code.constant(0, dtypes.int32)]
    least, most = code.loop(0, square.rows, 1, one_row, start)
    return most - least > _UNEVEN_BITS


def _evaluate(scope: Scope, kernel: WinogradKernel, place: list[Value], destination: Pointer) -> None:
    """Where a square overhangs the image, the last row or column stands in: it reaches only dropped outputs."""
    squares, direct, (image, *corner) = kernel.squares, kernel.direct, place
    first_row = image * scope.size(squares.height * squares.width)
    (origin,) = microkernel.row_starts(scope, direct.product, direct.row, [first_row])
    span, lanes = squares.side + TAPS - 1, scope.code.isa.lanes(dtypes.float32)
    down, across = (
        [(start * squares.side + n).minimum(scope.size(size + TAPS - 2)) * scope.size(stride) for n in range(span)]
        for start, size, stride in zip(corner, (squares.height, squares.width), kernel.strides, strict=True)
    )
    channel = loop_variable(squares.channels)

    def one_vector(at: Scope) -> None:
        assert at.lanes is not None
        source, mask = origin + at.bound[channel], at.lanes.mask
        values = _transform(
            matrices(squares.side).inputs, lambda y, x: (source + down[y] + across[x]).load(lanes, mask)
        )
        for point, value in enumerate(values):
            (destination + at.bound[channel] + at.size(squares.channels * point)).store(value, mask)

    scope.each(channel, one_vector, width=lanes)


def _multiply(
    scope: Scope,
    kernel: WinogradKernel,
    tiling: WinogradTiling,
    inputs: Pointer,
    sums: Pointer,
    count: Value,
    panel: Value,
) -> None:
    """One matrix product for each point, with the squares as its rows."""
    code, squares, height = scope.code, kernel.squares, tiling.tile_rows
    matmul = replace(kernel.direct.product, depth=(loop_variable(squares.channels),))
    width = matmul.panels.width
    piece, input_length = scope.size(squares.channels * width), scope.size(tiling.input_length)
    weights = scope.address(kernel.panels.first) + panel * piece * squares.points
    step = ceildiv(4 * width, ceildiv(estimate(tiling.block), height))

    def one_tile(point: Value, first: Value) -> None:
        at, own = scope.inner(), weights + point * piece
        # The next point's weights lie right behind, and each tile fetches its share of them.
        ahead = (own + piece).of(dtypes.int8) + first / height * at.size(squares.channels * step)
        prefetch = (
            microkernel.Prefetch(ahead, code.word(step), ceildiv(step, CACHE_LINE)) if tiling.prefetches else None
        )

        def multiply(rows: list[Value]) -> None:
            starts = [inputs + (row * input_length + point * at.size(squares.channels)) for row in rows]
            totals = microkernel.multiply(at, matmul, starts, [1], own, None, prefetch)
            microkernel.spill(totals, sums + (first * tiling.sums_length + point * width), tiling.sums_length)

        microkernel.for_each_height(at, product(squares.grid), height, first, (count - first).minimum(height), multiply)

    code.loop(0, squares.points, 1, lambda point: code.loop(0, count, height, lambda first: one_tile(point, first)))


def _finish(
    scope: Scope,
    kernel: WinogradKernel,
    square: _Square,
    sums: Pointer,
    outputs: Pointer,
    panel: Value,
    is_uneven: Value,
) -> None:
    code, squares, direct, side = scope.code, kernel.squares, kernel.direct, kernel.squares.side
    width, lanes, span = direct.product.panels.width, code.isa.lanes(dtypes.float32), side + TAPS - 1
    rows, columns, row_length = square.rows, square.columns, scope.size(squares.width)
    first = (square.image * scope.size(squares.height) + square.top) * row_length + square.left

    def interpolate(lane: Value, probe: Value) -> list[Value]:
        values = _transform(matrices(side).outputs, lambda y, x: (sums + lane + (y * span + x) * width).load(lanes))
        for position, value in enumerate(values):
            (outputs + lane + position * width).store(value)
        return [sum(values, probe)]

    def directly(y: Value) -> None:
        at, matmul = scope.inner(), direct.product
        numbers = [first + y * row_length + (columns - 1).minimum(x) for x in range(side)]
        starts, strides = microkernel.row_starts(at, matmul, direct.row, numbers), microkernel.row_strides(matmul)
        totals = microkernel.multiply(at, matmul, starts, strides, microkernel.panel_start(at, matmul, panel))
        microkernel.spill(totals, outputs + y * (side * width), width)

    # The transforms would spread a NaN over the square, and turn an infinity into one.
    (probe,) = code.loop(0, width, lanes, interpolate, [code.constant(0, dtypes.float32, lanes)])
    is_spoilt = is_uneven | (~(probe.apply("math.absf") < math.inf)).any()
    code.branch(is_spoilt, lambda: code.loop(0, rows, 1, directly))

    def finish_row(y: Value) -> None:
        emit_epilogue(scope.inner(), direct, outputs + y * (side * width), first + y * row_length, columns, panel)

    code.loop(0, rows, 1, finish_row)


def _transform(matrix: Matrix, element: Callable[[int, int], Value]) -> list[Value]:
    """`matrix @ elements @ matrix.T`, row by row."""
    span = range(len(matrix[0]))
    columns = [_applied(matrix, [element(y, x) for y in span]) for x in span]
    return [value for row in zip(*columns, strict=True) for value in _applied(matrix, row)]


def _applied(matrix: Matrix, values: Sequence[Value]) -> list[Value]:
    results = []
    for row in matrix:
        terms = [(factor, value) for factor, value in zip(row, values, strict=True) if factor]
        (factor, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
        total = total if factor == 1 else total * factor
        for factor, value in rest:
            if abs(factor) == 1:
                total = total + value if factor == 1 else total - value
            else:
                total = value.multiply_add(factor, total)
        results.append(total)
    return results
