"""The result type of each primitive op. Every other op that we know is a rule written in terms of these."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, TypeVar

from confluir import dtypes
from confluir.dtypes import DType
from confluir.formula import Size
from confluir.ir import shapes
from confluir.ir.tensor import Operand, Tensor, TensorType, number_dtype, qualified, result_type

Function = TypeVar("Function", bound=Callable[..., Any])

INFERENCE: dict[str, Callable[..., Any]] = {}


def infers(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        INFERENCE.update({qualified(name): function for name in names})
        return function

    return register


def _shape_of(*operands: Operand) -> tuple[Size, ...]:
    return shapes.broadcast(*(operand.shape for operand in operands if isinstance(operand, Tensor)))


def _both(*names: str) -> list[str]:
    return [f"{name}.{overload}" for name in names for overload in ("Tensor", "Scalar")]


def _accumulated(x: Tensor, dtype: DType | int | None) -> DType:
    return dtypes.lookup(dtype) if dtype is not None else x.dtype if x.dtype.category >= 2 else dtypes.int64


@infers("abs", "neg", "relu", "gelu", "floor", "ceil", "round", "trunc", "bitwise_not", "flip", "logcumsumexp")
@infers("slice_scatter", "as_strided_scatter", "scatter.src", "scatter_reduce.two", "index_put.hacked_twin")
def _like_first(x: Tensor, *_: Any) -> TensorType:
    return TensorType(x.shape, x.dtype)


@infers("exp", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "reciprocal", "erf", "sigmoid")
@infers("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh")
@infers("atan2", *_both("div"))
def _floating(*operands: Operand) -> TensorType:
    dtype = result_type(*operands)
    return TensorType(_shape_of(*operands), dtype if dtype.category >= 2 else dtypes.float32)


@infers(*_both("add", "sub", "mul", "remainder", "fmod"), "div.Tensor_mode", "div.Scalar_mode", "maximum", "minimum")
@infers("pow.Tensor_Tensor", "pow.Tensor_Scalar")
@infers(*(f"bitwise_{name}.Tensor" for name in ("and", "or", "xor", "left_shift", "right_shift")))
def _promoting(a: Operand, b: Operand, *_: Any) -> TensorType:
    return TensorType(_shape_of(a, b), result_type(a, b))


@infers(*_both("eq", "ne", "lt", "le", "gt", "ge"))
def _comparison(a: Operand, b: Operand) -> TensorType:
    return TensorType(_shape_of(a, b), dtypes.bool_)


@infers("where.self")
def _where(condition: Tensor, a: Tensor, b: Tensor) -> TensorType:
    return TensorType(_shape_of(condition, a, b), result_type(a, b))


@infers("to.dtype")
def _converted(x: Tensor, dtype: DType | int, *_: Any) -> TensorType:
    return TensorType(x.shape, dtypes.lookup(dtype))


@infers("view.dtype")
def _reinterpreted(x: Tensor, code: DType | int) -> TensorType:
    dtype = dtypes.lookup(code)
    last = [size * max(x.dtype.bits, 8) // max(dtype.bits, 8) for size in x.shape[-1:]]
    return TensorType((*x.shape[:-1], *last), dtype)


@infers("full")
def _full(shape: Sequence[Size], value: Any, dtype: DType | int | None, *_: Any) -> TensorType:
    return TensorType(tuple(shape), result_type(value) if dtype is None else dtypes.lookup(dtype))


@infers("arange")
def _arange(count: Size, dtype: DType | int | None, *_: Any) -> TensorType:
    return TensorType((count,), number_dtype(count) if dtype is None else dtypes.lookup(dtype))


@infers("view")
def _view(x: Tensor, shape: Sequence[Size]) -> TensorType:
    return TensorType(shapes.reshaped(x.shape, shape), x.dtype)


@infers("permute")
def _permute(x: Tensor, dims: Sequence[int]) -> TensorType:
    if sorted(x.axis(dim) for dim in dims) != list(range(x.rank)):
        raise ValueError(f"{list(dims)} is no permutation of the dimensions of {x}")
    return TensorType(tuple(x.shape[dim] for dim in dims), x.dtype)


@infers("broadcast_to")
def _broadcast_to(x: Tensor, shape: Sequence[Size]) -> TensorType:
    if len(shape) < x.rank:
        raise ValueError(f"cannot expand {x} to {list(shape)}")
    pairs = zip([1] * (len(shape) - x.rank) + list(x.shape), shape, strict=True)
    sizes = [old if new == -1 else new if old == 1 else shapes.same_size(old, new) for old, new in pairs]
    for size in sizes:
        shapes.require(size, f"a size of {size} to be at least 0")
    return TensorType(tuple(sizes), x.dtype)


@infers("as_strided")
def _as_strided(x: Tensor, shape: Sequence[Size], *_: Any) -> TensorType:
    return TensorType(tuple(shape), x.dtype)


@infers("slice.Tensor")
def _slice(x: Tensor, dim: int, start: Size | None, end: Size | None, step: Size) -> TensorType:
    _, length = shapes.slice_bounds(x.shape[dim], start, end, step)
    return TensorType(shapes.replaced(x.shape, x.axis(dim), length), x.dtype)


@infers("cat")
def _cat(tensors: Sequence[Tensor], dim: int) -> TensorType:
    dim = tensors[0].axis(dim)
    columns = zip(*(tensor.shape for tensor in tensors), strict=True)
    shape = [sum(column) if axis == dim else reduce(shapes.same_size, column) for axis, column in enumerate(columns)]
    return TensorType(tuple(shape), result_type(*tensors))


@infers("constant_pad_nd")
def _pad(x: Tensor, amounts: Sequence[Size], _: Any) -> TensorType:
    shape = list(x.shape)
    for position, amount in enumerate(amounts):
        shape[-1 - position // 2] += amount
    return TensorType(tuple(shape), x.dtype)


@infers("sum.dim_IntList", "prod.dim_int")
def _accumulation(x: Tensor, dims: int | Sequence[int] | None, keepdim: bool, dtype: DType | int | None) -> TensorType:
    return TensorType(shapes.reduced(x.shape, x.axes(dims), keepdim), _accumulated(x, dtype))


@infers("amax", "amin")
def _extremum(x: Tensor, dims: Sequence[int], keepdim: bool) -> TensorType:
    for axis in x.axes(dims):
        shapes.require(x.shape[axis] - 1, f"{x.shape[axis]} >= 1, to take an extreme over")
    return TensorType(shapes.reduced(x.shape, x.axes(dims), keepdim), x.dtype)


@infers("_assert_async.msg")
def _nothing(*_: Any) -> list[TensorType]:
    return []


@infers("confluir.peak")
def _peak(x: Tensor, dims: Sequence[int], keepdim: bool) -> TensorType:
    return TensorType(shapes.reduced(x.shape, x.axes(dims), keepdim), x.dtype)


@infers("confluir.segments")
def _segments(x: Tensor, borders: Tensor, _: str) -> TensorType:
    return TensorType((borders.shape[0] - 1, x.shape[1]), x.dtype)


@infers("confluir.fourier")
def _fourier(parts: Sequence[Tensor], _: Any, dim: int, __: Size, ___: int, kept: Size, is_real: bool) -> TensorType:
    return TensorType((*shapes.replaced(parts[0].shape, dim, kept), 1 if is_real else 2), parts[0].dtype)


@infers("confluir.eliminate")
def _eliminate(matrices: Sequence[Tensor], method: str) -> TensorType:
    *others, columns = matrices[0].shape
    return TensorType((*others, columns + (1 if method == "lu" else 0)), matrices[0].dtype)


@infers("cumsum", "cumprod")
def _scan(x: Tensor, _: int, dtype: DType | int | None) -> TensorType:
    return TensorType(x.shape, _accumulated(x, dtype))


@infers("sort", "cummax", "cummin")
def _values_and_indices(x: Tensor, *_: Any) -> list[TensorType]:
    return [TensorType(x.shape, x.dtype), TensorType(x.shape, dtypes.int64)]


@infers("matmul")
def _matmul(a: Tensor, b: Tensor) -> TensorType:
    shapes.same_size(a.shape[-1], b.shape[max(b.rank - 2, 0)])
    columns = b.shape[-1:] if b.rank > 1 else ()
    return TensorType((*shapes.broadcast(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns), result_type(a, b))


@infers("convolution")
def _convolution(
    x: Tensor,
    weight: Tensor,
    _: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> TensorType:
    pairs = list(zip(shapes.windows(x.rank - 2, weight.shape[2:], stride, padding, dilation), x.shape[2:], strict=True))
    shapes.same_size(x.shape[1], weight.shape[0] if transposed else weight.shape[1] * groups)
    if not transposed:
        return TensorType((x.shape[0], weight.shape[0], *(window.positions(n) for window, n in pairs)), x.dtype)
    extras = list(output_padding) * (len(pairs) // len(output_padding))
    sizes = [(n - 1) * w.stride - 2 * w.padding + w.span + extra for (w, n), extra in zip(pairs, extras, strict=True)]
    return TensorType((x.shape[0], weight.shape[1] * groups, *sizes), x.dtype)


def _pooled(x: Tensor, windows: list[shapes.Window], ceil_mode: bool) -> TensorType:
    lengths = x.shape[-len(windows) :]
    sizes = [window.positions(length, ceil_mode) for window, length in zip(windows, lengths, strict=True)]
    return TensorType((*x.shape[: -len(windows)], *sizes), x.dtype)


def _max_pool(rank: int, x: Tensor, *settings: Any) -> TensorType:
    return _pooled(x, shapes.windows(rank, *settings[:4]), ceil_mode=settings[4])


def _average_pool(rank: int, x: Tensor, *settings: Any) -> TensorType:
    return _pooled(x, shapes.windows(rank, *settings[:3]), ceil_mode=settings[3])


def _max_pool_with_indices(rank: int, x: Tensor, *settings: Any) -> list[TensorType]:
    values = _max_pool(rank, x, *settings)
    return [values, TensorType(values.shape, dtypes.int64)]


for _rank in (1, 2, 3):
    infers(f"max_pool{_rank}d")(partial(_max_pool, _rank))
    infers(f"max_pool{_rank}d_with_indices")(partial(_max_pool_with_indices, _rank))
    infers(f"avg_pool{_rank}d")(partial(_average_pool, _rank))


@infers("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d")
def _adaptive_pool(x: Tensor, sizes: Sequence[Size]) -> TensorType:
    return TensorType((*x.shape[: -len(sizes)], *sizes), x.dtype)


@infers("embedding")
def _embedding(weight: Tensor, indices: Tensor, *_: Any) -> TensorType:
    return TensorType((*indices.shape, *weight.shape[1:]), weight.dtype)


@infers("index_select")
def _index_select(x: Tensor, dim: int, index: Tensor) -> TensorType:
    return TensorType(shapes.replaced(x.shape, x.axis(dim), index.numel) if x.rank else (), x.dtype)


@infers("gather")
def _gather(x: Tensor, _: int, index: Tensor, *__: Any) -> TensorType:
    return TensorType(index.shape, x.dtype)


@infers("index.Tensor_hacked_twin")
def _index(x: Tensor, indices: Sequence[Tensor]) -> TensorType:
    return TensorType((*_shape_of(*indices), *x.shape[len(indices) :]), x.dtype)
