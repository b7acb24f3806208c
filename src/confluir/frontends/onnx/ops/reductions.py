"""Reductions, running totals and softmax."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from confluir import dtypes
from confluir.formula import is_nonnegative, maximum, product
from confluir.frontends.onnx import known
from confluir.frontends.onnx.builder import current_builder
from confluir.frontends.onnx.known import IntsOperand
from confluir.frontends.onnx.registry import converts
from confluir.ir import ops, shapes
from confluir.ir.tensor import Tensor, emit

# Each keeps the dimensions that it reduces; no dimensions means none, and not all.
Reduction = Callable[[Tensor, list[int]], Tensor]


def _sum(x: Tensor, dims: list[int]) -> Tensor:
    return x.sum(dims, keepdim=True) if dims else x


def _product(x: Tensor, dims: list[int]) -> Tensor:
    for dim in dims:
        x = emit("prod.dim_int", x, dim, True)
    return x


def highest(x: Tensor, dims: list[int]) -> Tensor:
    """Of no elements, it is the dtype's lowest value."""
    return ops.peak(x, dims, keepdim=True) if dims else x


def lowest(x: Tensor, dims: list[int]) -> Tensor:
    if all(is_nonnegative(x.shape[dim] - 1) for dim in dims):
        return x.amin(dims, keepdim=True) if dims else x
    reverse = operator.neg if x.dtype.is_float else operator.invert  # the lowest integer has no negative
    return reverse(highest(reverse(x), dims))


def _mean(x: Tensor, dims: list[int]) -> Tensor:
    """ONNX Runtime's mean of no elements is 0."""
    count = maximum(product(x.shape[dim] for dim in dims), 1)
    return _sum(x, dims) / count if x.dtype.is_float else emit("div.Scalar_mode", _sum(x, dims), count, "trunc")


def _real(x: Tensor) -> Tensor:
    return x if x.dtype.is_float else x.to(dtypes.float64)


def _log_sum_exp(x: Tensor, dims: list[int]) -> Tensor:
    largest = highest(_real(x), dims)
    shift = largest.where(~ops.isinf(largest), 0)
    return _sum((_real(x) - shift).exp(), dims).log() + shift


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": _sum,
    "ReduceProd": _product,
    "ReduceMax": highest,
    "ReduceMin": lowest,
    "ReduceMean": _mean,
    "ReduceL1": lambda x, dims: _sum(abs(x), dims),
    "ReduceL2": lambda x, dims: _sum(_real(x) * _real(x), dims).sqrt(),
    "ReduceSumSquare": lambda x, dims: _sum(x * x, dims),
    "ReduceLogSum": lambda x, dims: _sum(_real(x), dims).log(),
    "ReduceLogSumExp": _log_sum_exp,
}


def _reduce(
    reduction: Reduction, x: Tensor, /, axes: IntsOperand | None = None, *, keepdims: int, noop_with_empty_axes: int = 0
) -> Tensor:
    wanted = [] if axes is None else known.ints(axes)
    dims = [] if noop_with_empty_axes and not wanted else x.axes(wanted)
    return reduction(ops.widen(x), dims).to(x.dtype).reshape(shapes.reduced(x.shape, dims, bool(keepdims)))


def _position_of(name: str, x: Tensor, /, *, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
    if not select_last_index:
        return emit(name, x, axis, bool(keepdims))
    return -emit(name, emit("flip", x, [axis]), axis, bool(keepdims)) + (x.shape[axis] - 1)


def _running(name: str, start: int, x: Tensor, axis: IntsOperand, /, *, exclusive: int, reverse: int) -> Tensor:
    dim = x.axis(*known.ints(axis))
    flipped = [dim] * bool(reverse)
    terms = emit("flip", x, flipped)
    if exclusive:
        shift = [int(other == dim) for other in range(x.rank)]
        terms = ops.pad(terms, shift, [0] * x.rank, start).narrow(dim, 0, x.shape[dim])
    return emit("flip", emit(name, terms, dim).to(x.dtype), flipped)


def softmax(x: Tensor, dim: int) -> Tensor:
    if x.dtype is not dtypes.float16:
        return emit("softmax.int", x, dim)
    # ONNX defines it by ops that each round, and its tests of attention are tight enough to tell.
    weights = (x - highest(x, [dim])).exp()
    total = ops.widen(weights).sum(dim, keepdim=True)
    return (weights / total.where(ops.isinf(total.to(x.dtype)), total.to(x.dtype))).to(x.dtype)


def _log_of_sum(terms: Tensor, dims: list[int]) -> Tensor:
    """Keeping a term of 1 out of the sum keeps the precision of a result close to 0, as ONNX's tests demand."""
    ones, rest = _sum((terms == 1).to(terms.dtype), dims), _sum(terms.where(terms != 1, 0), dims)
    return ops.where(ones > 0, (rest + ops.maximum(ones - 1, 0)).log1p(), rest.log())


def _log_softmax(x: Tensor, dim: int) -> Tensor:
    shifted = ops.widen(x) - highest(ops.widen(x), [dim])
    return (shifted - _log_of_sum(shifted.exp(), [dim])).to(x.dtype)


def _recipe(x: Tensor) -> tuple[str, list[Any]]:
    """Looks through the conversions between half and single precision."""
    name, operands = current_builder().recipes.get(x, ("", []))
    return _recipe(operands[0]) if name == "to.dtype" and operands[0].dtype.wide is x.dtype.wide else (name, operands)


@converts("Log")
def logarithm(x: Tensor) -> Tensor:
    """A LogSoftmax that is written out gets the same precision as the op."""
    name, operands = _recipe(x)
    if name == "sum.dim_IntList" and operands[2] and _recipe(operands[0])[0] == "exp":
        return _log_of_sum(operands[0], operands[1]).to(x.dtype)
    return x.log().to(x.dtype)


def _hardmax(x: Tensor, dim: int) -> Tensor:
    places, is_best = ops.positions(x, dim), (x == highest(x, [dim])) | ops.isnan(x)
    return (places == lowest(places.where(is_best, x.shape[dim]), [dim])).to(x.dtype)


def normalized(function: Callable[[Tensor, int], Tensor], x: Tensor, /, *, axis: int, version: int) -> Tensor:
    dim = x.axis(axis)
    if version >= 13 or dim == x.rank - 1:
        return function(x, dim)
    # Early versions take all dimensions from the axis on as one.
    return function(x.reshape([*x.shape[:dim], product(x.shape[dim:])]), dim).reshape(x.shape)


for _name, _reduction in _REDUCTIONS.items():
    converts(_name)(partial(_reduce, _reduction))
converts("ArgMax")(partial(_position_of, "argmax"))
converts("ArgMin")(partial(_position_of, "argmin"))
converts("CumSum")(partial(_running, "cumsum", 0))
converts("CumProd")(partial(_running, "cumprod", 1))
converts("LogCumSumExp")(lambda x, *, axis: emit("logcumsumexp", x, axis))
converts("Softmax")(partial(normalized, softmax))
converts("LogSoftmax")(partial(normalized, _log_softmax))
converts("Hardmax")(partial(normalized, _hardmax))
