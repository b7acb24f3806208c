"""Ops whose steps depend on each other (scans, scatters and sorting), as `scf` loops over tensors."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from torch_mlir import ir
from torch_mlir.dialects import scf

from confluir import dtypes
from confluir.formula import Size, Symbol, ceildiv, interval, loop_variable, minimum
from confluir.ir import ops, shapes
from confluir.ir.context import create
from confluir.ir.tensor import Tensor, TensorType, active_builder, emit
from confluir.lowering.linalg.indexing import along, leading, require_within
from confluir.lowering.linalg.loops import COMBINE, Elements, Index, empty, tabulate
from confluir.lowering.linalg.scalar import Scalar
from confluir.lowering.registry import linalg_rule

Step: TypeAlias = Callable[[Elements, Index, Tensor], tuple[Sequence[Size | Scalar], Scalar]]

_MAX_SORTED_BITS = 31


def _nest(
    current: ir.Value, extents: Sequence[Size], values: dict[Symbol, ir.Value], body: Callable[[ir.Value], ir.Value]
) -> ir.Value:
    """Carry a tensor through a loop for each extent, entering each loop's variable into `values`."""
    if not extents:
        return body(current)
    builder = active_builder.get()
    loop = scf.ForOp(builder.index(0), builder.index(extents[0]), builder.index(1), [current])
    values[loop_variable(extents[0])] = loop.induction_variable
    with builder.inside(loop.operation, loop.body):
        scf.YieldOp([_nest(loop.inner_iter_args[0], extents[1:], values, body)])
    return loop.results[0]


def _updated(start: Tensor, extents: Sequence[Size], step: Step) -> Tensor:
    """`start` after writing, for each index below `extents` in order, the element that `step` gives where it says."""
    values: dict[Symbol, ir.Value] = {}
    at = Elements(values.__getitem__)

    def write(current: ir.Value) -> ir.Value:
        where, element = step(at, tuple(v.formula for v in values), Tensor(current, start.shape, start.dtype))
        return create("tensor.insert", current.type, [element.to(start.dtype).value, current, *at.indices(where)])

    return Tensor(_nest(active_builder.get().as_builtin(start), extents, values, write), start.shape, start.dtype)


def _scan(kind: str, out: TensorType, x: Tensor, dim: int, _: Any) -> Tensor:
    x = x.to(out.dtype)
    if x.rank == 0 or x.numel == 0:
        return x
    dim = x.axis(dim)

    def step(at: Elements, i: Index, partial_results: Tensor) -> tuple[Index, Scalar]:
        following = shapes.replaced(i, dim, i[dim] + 1)
        return following, COMBINE[kind](at.read(partial_results, i), at.read(partial_results, following))

    wide = x.to(dtypes.float64 if x.dtype is dtypes.float32 else x.dtype.wide)  # as PyTorch accumulates
    return _updated(wide, shapes.replaced(x.shape, dim, x.shape[dim] - 1), step).to(out.dtype)


linalg_rule("cumsum")(partial(_scan, "sum"))
linalg_rule("cumprod")(partial(_scan, "prod"))


@linalg_rule("scatter.src", "scatter_reduce.two")
def scatter(_: TensorType, x: Tensor, dim: int, index: Tensor, source: Tensor, kind: str = "", *__: Any) -> Tensor:
    if index.numel == 0:
        return x
    require_within(index, x, x.axis(dim))
    require_within(index, source, None)

    def step(at: Elements, i: Index, current: Tensor) -> tuple[list[Size | Scalar], Scalar]:
        padded = i + (0,) * max(x.rank, source.rank)
        where, element = along(at, x, dim, at.read(index, i), padded), at.read(source, padded[: source.rank])
        return where, COMBINE[kind](at.read(current, where), element.to(current.dtype)) if kind else element

    return _updated(ops.widen(x), index.shape, step).to(x.dtype)


@linalg_rule("index_put.hacked_twin")
def index_put(_: TensorType, x: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool) -> Tensor:
    extents = (*shapes.broadcast(*(index.shape for index in indices)), *x.shape[len(indices) :])
    values = values.reshape(values.shape[max(values.rank - len(extents), 0) :]).expand(extents)

    def step(at: Elements, i: Index, current: Tensor) -> tuple[list[Size | Scalar], Scalar]:
        where, element = leading(at, x, indices, i), at.read(values, i).to(x.dtype)
        return where, at.read(current, where) + element if accumulate else element

    return _updated(x, extents, step)


@linalg_rule("sort")
def sort(outs: Sequence[TensorType], x: Tensor, dim: int, descending: bool) -> list[Tensor]:
    """A stable merge sort in which NaN is largest. Upstream's is a bubble sort that NaN confuses."""
    if x.rank == 0:
        return [x, ops.full((), 0, dtypes.int64)]
    dim = x.axis(dim)
    length = x.shape[dim]
    order = tabulate(outs[1], lambda at, i: at.integer(i[dim]))
    levels = int(min(interval(length)[1] - 1, (1 << _MAX_SORTED_BITS) - 1)).bit_length() if x.numel != 0 else 0
    for level in range(levels):
        order = _merged(x, order, dim, 1 << level, descending)
    return [emit("gather", x, dim, order), order]


def _merged(x: Tensor, order: Tensor, dim: int, width: int, descending: bool) -> Tensor:
    """Merge neighbouring sorted runs of `order`, each `width` long."""
    builder, length = active_builder.get(), x.shape[dim]
    values: dict[Symbol, ir.Value] = {}
    at = Elements(values.__getitem__)

    def precedes(a: Scalar, b: Scalar) -> Scalar:
        a, b = (b, a) if descending else (a, b)
        return (a < b) | ((b != b) & (a == a))

    def merge(current: ir.Value) -> ir.Value:
        *i, pair = (variable.formula for variable in values)
        start = pair * 2 * width
        middle, end = minimum(start + width, length), minimum(start + 2 * width, length)
        loop = scf.ForOp(at(start), at(end), builder.index(1), [current, at.integer(start).value])
        with builder.inside(loop.operation, loop.body):
            position = loop_variable(length)
            values[position] = loop.induction_variable
            left = Scalar(loop.inner_iter_args[1], dtypes.int64)
            right = at.integer(middle + position.formula) - left
            last = at.integer(length - 1)
            a, b = (at.read(order, [*i[:dim], head.minimum(last), *i[dim:]]) for head in (left, right))
            overtakes = precedes(at.read(x, [*i[:dim], b, *i[dim:]]), at.read(x, [*i[:dim], a, *i[dim:]]))
            from_right = (left >= at.integer(middle)) | ((right < at.integer(end)) & overtakes)
            where = at.indices([*i[:dim], position.formula, *i[dim:]])
            written = [from_right.select(b, a).value, loop.inner_iter_args[0], *where]
            scf.YieldOp([create("tensor.insert", current.type, written), from_right.select(left, left + 1).value])
        return loop.results[0]

    extents = [*x.shape[:dim], *x.shape[dim + 1 :], ceildiv(length, 2 * width)]
    return Tensor(_nest(empty(order.shape, order.dtype).value, extents, values, merge), order.shape, order.dtype)
