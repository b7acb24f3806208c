"""Every gather and scatter as rows of a matrix. Upstream's other forms mishandle negative and broadcast indices."""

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


def put_rows(
    scatter: Callable[..., Tensor], x: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool
) -> Tensor:
    """`index_put`, by a dialect's `scatter(table, positions, rows, kind)`."""
    positions, trailing = _flat_positions(x, _from_the_front(x, indices)), x.shape[len(indices) :]
    extents = positions.shape + trailing
    values = values.reshape(values.shape[max(values.rank - len(extents), 0) :]).to(x.dtype).expand(extents)
    table = x.reshape([product(x.shape[: len(indices)]), product(trailing)])
    rows = values.reshape([positions.numel, product(trailing)])
    return scatter(table, positions.reshape([positions.numel]), rows, "sum" * accumulate).reshape(x.shape)


def positions_along(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """Where in all of `x` a gather along `dim` reads."""
    indices = [index.to(dtypes.int64) if axis == x.axis(dim) else ops.positions(index, axis) for axis in range(x.rank)]
    return _flat_positions(x, indices)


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
    x, ranked = x.reshape(x.shape or [1]), index.reshape(index.shape or [1])
    return _rows(x, x.rank, positions_along(x, dim, ranked)).reshape(index.shape)


def _index_select(x: Tensor, dim: int, index: Tensor) -> Any:
    if x.rank == 0:
        return x
    return _rows(x.transpose(0, dim), 1, index.reshape([index.numel])).transpose(0, dim)


RULES: dict[str, Callable[..., Any]] = {
    "index.Tensor_hacked_twin": _index,
    "slice_scatter": _slice_scatter,
    "gather": _gather,
    "index_select": _index_select,
}
