"""Every gather as rows taken from a matrix. Upstream's other forms mishandle negative and broadcast indices."""

from collections.abc import Callable, Sequence
from typing import Any

from confluir import dtypes
from confluir.formula import Size, product
from confluir.ir import ops, shapes
from confluir.ir.tensor import Tensor, emit


def _rows(x: Tensor, leading: int, positions: Tensor) -> Tensor:
    """`positions` count through the first `leading` dimensions of `x`, as if they were one."""
    table = x.reshape([product(x.shape[:leading]), product(x.shape[leading:])])
    table = table.to(dtypes.int8) if x.dtype is dtypes.bool_ else table
    taken = emit("embedding", table, positions.to(dtypes.int64).reshape([positions.numel]))
    return taken.reshape(positions.shape + x.shape[leading:]).to(x.dtype)


def _flat_positions(x: Tensor, indices: Sequence[Tensor]) -> Tensor:
    flat = indices[0]
    for index, size in zip(indices[1:], x.shape[1:], strict=False):
        flat = flat * size + index
    return flat.expand(shapes.broadcast(*(index.shape for index in indices)))


def _from_the_front(x: Tensor, indices: Sequence[Tensor]) -> list[Tensor]:
    wide = [index.to(dtypes.int64) for index in indices]
    return [ops.where(index < 0, index + size, index) for index, size in zip(wide, x.shape, strict=False)]


def _index(x: Tensor, indices: Sequence[Tensor]) -> Tensor:
    return _rows(x, len(indices), _flat_positions(x, _from_the_front(x, indices)))


def _index_put(x: Tensor, indices: Sequence[Tensor], *rest: Any) -> Tensor:
    return emit("index_put.hacked_twin", x, _from_the_front(x, indices), *rest)


def _slice_scatter(x: Tensor, source: Tensor, dim: int, start: Size | None, end: Size | None, step: Size) -> Tensor:
    """Upstream would make a scatter of it, which few compilers run well."""
    first, length = shapes.slice_bounds(x.shape[dim], start, end, step)
    source = source.to(x.dtype).expand(shapes.replaced(x.shape, x.axis(dim), length))
    if step == 1 or length == 0:
        before, after = (0, first), (first + length, x.shape[dim] - first - length)
        left, right = ([x.narrow(dim, *span)] if span[1] != 0 else [] for span in (before, after))
        return ops.cat([*left, *[source] * (length != 0), *right], dim)
    offsets = ops.positions(x, dim) - first
    nearest = ops.clamp(offsets // step, 0, length - 1)
    return ops.where(nearest * step == offsets, _index_select(source, dim, nearest), x)


def _gather(x: Tensor, dim: int, index: Tensor, *_: Any) -> Any:
    if x.rank == 0 or index.rank != x.rank:
        return NotImplemented
    indices = [index.to(dtypes.int64) if axis == x.axis(dim) else ops.positions(index, axis) for axis in range(x.rank)]
    return _rows(x, x.rank, _flat_positions(x, indices))


def _index_select(x: Tensor, dim: int, index: Tensor) -> Any:
    if x.rank == 0:
        return x
    return _rows(x.transpose(0, dim), 1, index.reshape([index.numel])).transpose(0, dim)


RULES: dict[str, Callable[..., Any]] = {
    "index.Tensor_hacked_twin": _index,
    "index_put.hacked_twin": _index_put,
    "slice_scatter": _slice_scatter,
    "gather": _gather,
    "index_select": _index_select,
}
