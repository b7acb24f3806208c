"""Views and copies. Tensors are values here, so the two are the same, and strides play no part."""

from collections.abc import Sequence
from typing import Any

from confluir import dtypes
from confluir.formula import Size, ceildiv, is_unequal, maximum, minimum, product
from confluir.ir import ops, shapes
from confluir.ir.tensor import Number, Operand, Tensor, as_tensor, emit, result_type
from confluir.lowering.registry import rule


@rule("aten.alias", "aten.clone", "aten.contiguous", "aten.detach", "aten.lift_fresh")
@rule("aten.detach_copy", "aten.lift_fresh_copy", "prims.copy_strided")
def identity(x: Tensor, *_: Any) -> Tensor:
    return x


@rule("aten._to_copy", "prims.convert_element_type")
def to_copy(x: Tensor, dtype: int | None, *_: Any) -> Tensor:
    return x if dtype is None else x.to(dtype)


@rule("aten.copy")
def copy(destination: Tensor, source: Tensor, *_: Any) -> Tensor:
    source = source.reshape(source.shape[max(source.rank - destination.rank, 0) :])
    return source.to(destination.dtype).expand(destination.shape)


@rule("aten.view", "aten.reshape", "aten._unsafe_view")
def reshape(x: Tensor, shape: Sequence[Size]) -> Tensor:
    result = shapes.reshaped(x.shape, shape)
    return x if result == x.shape else emit("view", x, list(result))


@rule("aten.resize")
def resize(x: Tensor, shape: Sequence[Size], *_: Any) -> Tensor:
    """PyTorch leaves the new elements undefined."""
    return ops.pad(x.reshape([x.numel]), [0], [product(shape) - x.numel]).reshape(shape)


@rule("aten.expand")
def expand(x: Tensor, shape: Sequence[Size], *_: Any) -> Tensor:
    return x.expand([x.shape[dim - len(shape)] if size == -1 else size for dim, size in enumerate(shape)])


@rule("aten.unsqueeze")
def unsqueeze(x: Tensor, dim: int) -> Tensor:
    return x.unsqueeze(dim)


@rule("aten.squeeze", "aten.squeeze.dim", "aten.squeeze.dims")
def squeeze(x: Tensor, dims: int | Sequence[int] | None = None) -> Tensor:
    axes = [] if dims == [] else x.axes(dims)
    for size in (x.shape[axis] for axis in axes if x.shape[axis] != 1):
        shapes.require(is_unequal(size, 1), f"{size} != 1, or squeeze would change the rank")
    return x.reshape([size for axis, size in enumerate(x.shape) if size != 1 or axis not in axes])


@rule("aten.t")
def t(x: Tensor) -> Tensor:
    return x.transpose(0, -1)


@rule("aten.transpose.int")
def transpose(x: Tensor, first: int, second: int) -> Tensor:
    return x.transpose(first, second)


@rule("aten.slice.Tensor")
def slice_(x: Tensor, dim: int, start: Size | None, end: Size | None, step: Size) -> Any:
    return x if shapes.slice_bounds(x.shape[dim], start, end, step)[1] == x.shape[dim] else NotImplemented


def _position(x: Tensor, dim: int, index: Size) -> Size:
    position = shapes.wrapped(index, x.shape[dim])
    for margin in (position, x.shape[dim] - 1 - position):
        shapes.require(margin, f"index {index} to lie within {x.shape[dim]}")
    return position


@rule("aten.select.int")
def select(x: Tensor, dim: int, index: Size | Number) -> Tensor:
    dim = x.axis(dim)
    if isinstance(index, Number):
        return emit("index.Tensor", x, [None] * dim + [index.tensor])
    return x.narrow(dim, _position(x, dim, index), 1).reshape(x.shape[:dim] + x.shape[dim + 1 :])


@rule("aten.select_scatter")
def select_scatter(x: Tensor, source: Tensor, dim: int, index: Size) -> Tensor:
    position = _position(x, dim, index)
    return emit("slice_scatter", x, source.unsqueeze(x.axis(dim)), dim, position, position + 1, 1)


@rule("aten.split_with_sizes")
def split_with_sizes(x: Tensor, sizes: Sequence[Size], dim: int) -> list[Tensor]:
    shapes.same_size(sum(sizes), x.shape[dim])
    return [x.narrow(dim, sum(sizes[:piece]), size) for piece, size in enumerate(sizes)]


@rule("aten.cat")
def cat(tensors: Sequence[Tensor], dim: int) -> Tensor:
    dtype = result_type(*tensors)
    # A 1-D empty tensor may be joined to a tensor of any rank.
    ranked = [x for x in tensors if x.shape != (0,)] or list(tensors[:1])
    return ops.cat([x.to(dtype) for x in [x for x in ranked if x.shape[dim] != 0] or ranked[:1]], dim)


@rule("aten.repeat")
def repeat(x: Tensor, counts: Sequence[Size]) -> Tensor:
    pairs = list(zip(counts, (1,) * (len(counts) - x.rank) + x.shape, strict=True))
    spaced = x.reshape([size for _, own in pairs for size in (1, own)])
    return spaced.expand([size for pair in pairs for size in pair]).reshape([product(pair) for pair in pairs])


@rule("aten.roll")
def roll(x: Tensor, shifts: Sequence[Size], dims: Sequence[int]) -> Tensor:
    if not dims:
        return roll(x.reshape([x.numel]), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        kept = minimum(-shift % maximum(x.shape[dim], 1), x.shape[dim])
        x = x if kept == 0 else ops.cat([x.narrow(dim, kept, x.shape[dim] - kept), x.narrow(dim, 0, kept)], dim)
    return x


@rule("aten.constant_pad_nd")
def pad(x: Tensor, amounts: Sequence[Size], value: Operand) -> Any:
    if not isinstance(value, int | float):
        # The primitive takes only a constant.
        inside = emit("constant_pad_nd", ops.full(x.shape, True, dtypes.bool_), amounts, 0)
        return emit("constant_pad_nd", x, amounts, 0).where(inside, as_tensor(value, x.dtype))
    return x if all(amount == 0 for amount in amounts) else NotImplemented


@rule("aten.unfold")
def unfold(x: Tensor, dim: int, size: Size, step: Size) -> Tensor:
    if x.rank == 0:
        return x.reshape([1]).narrow(0, 0, size)
    dim = x.axis(dim)
    count = ceildiv(x.shape[dim] - size + 1, step)
    taps = emit("index.Tensor", x, [None] * dim + [ops.arange(count).unsqueeze(1) * step + ops.arange(size)])
    return taps.permute([*range(dim + 1), *range(dim + 2, taps.rank), dim + 1])


def _diagonal_indices(x: Tensor, offset: Size, first: int, second: int) -> tuple[list[int], list[Tensor | None]]:
    """An order that puts the two dimensions last, and the indices of the diagonal in that order."""
    others = [dim for dim in range(x.rank) if dim not in (x.axis(first), x.axis(second))]
    row, column = maximum(-offset, 0), maximum(offset, 0)
    steps = ops.arange(maximum(minimum(x.shape[first] - row, x.shape[second] - column), 0))
    return [*others, x.axis(first), x.axis(second)], [*[None] * len(others), steps + row, steps + column]


@rule("aten.diagonal")
def diagonal(x: Tensor, *which: Any) -> Tensor:
    order, indices = _diagonal_indices(x, *which)
    return emit("index.Tensor", x.permute(order), indices)


@rule("aten.diagonal_scatter")
def diagonal_scatter(x: Tensor, source: Tensor, *which: Any) -> Tensor:
    order, indices = _diagonal_indices(x, *which)
    return emit("index_put", x.permute(order), indices, source).permute(shapes.inverse(order))


def _strided_positions(shape: Sequence[Size], strides: Sequence[Size], offset: Size | None) -> Tensor:
    positions = ops.arange(1).reshape([]) + (0 if offset is None else offset)
    for size, stride in zip(shape, strides, strict=True):
        positions = positions.unsqueeze(-1) + ops.arange(size) * stride
    return positions


@rule("aten.as_strided")
def as_strided(x: Tensor, *geometry: Any) -> Tensor:
    """`x` counts as dense and row-major; a frontend that knows of strides has to make it so."""
    return emit("index.Tensor", x.reshape([x.numel]), [_strided_positions(*geometry)])


@rule("aten.as_strided_scatter")
def as_strided_scatter(x: Tensor, source: Tensor, *geometry: Any) -> Tensor:
    return emit("index_put", x.reshape([x.numel]), [_strided_positions(*geometry)], source).reshape(x.shape)
