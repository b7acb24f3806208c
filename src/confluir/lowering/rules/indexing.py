"""Advanced indexing and scatters, brought to the form in which the indexed dimensions come first."""

from collections.abc import Sequence
from typing import Any

from confluir import dtypes
from confluir.errors import UnsupportedError
from confluir.ir import ops, shapes
from confluir.ir.tensor import Operand, Tensor, emit
from confluir.lowering.registry import rule


class _Arrangement:
    """The index tensors of `x[indices]`, and the order of dimensions in which they lead."""

    def __init__(self, x: Tensor, indices: Sequence[Tensor | None]) -> None:
        self.tensors = [index for index in indices if index is not None]
        if any(_is_mask(index) for index in self.tensors):
            raise UnsupportedError("indexing with a mask gives a size that depends on data")
        indexed = [dim for dim, index in enumerate(indices) if index is not None]
        self.order = indexed + [dim for dim in range(x.rank) if dim not in indexed]
        chosen = len(shapes.broadcast(*(index.shape for index in self.tensors)))
        # The chosen dimensions stand where the indexed ones stood if those were neighbours, else in front.
        before = indexed[0] if indexed[-1] - indexed[0] == len(indexed) - 1 else 0
        rank = chosen + x.rank - len(indexed)
        self.result_order = [*range(chosen, chosen + before), *range(chosen), *range(chosen + before, rank)]


def _is_mask(index: Tensor) -> bool:
    return index.dtype in (dtypes.bool_, dtypes.uint8)


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(dim) for dim in range(len(order))]


@rule("aten.index.Tensor", "aten._unsafe_index.Tensor")
def index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    arranged = _Arrangement(x, indices)
    return emit("index.Tensor_hacked_twin", x.permute(arranged.order), arranged.tensors).permute(arranged.result_order)


@rule("aten.index_put", "aten._unsafe_index_put")
def index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool) -> Tensor:
    *skipped, last = indices
    if last is not None and _is_mask(last) and values.numel == 1 and all(index is None for index in skipped):
        mask = last.to(dtypes.bool_).reshape(last.shape + (1,) * (x.rank - len(skipped) - last.rank))
        value = values.reshape([]).to(x.dtype)
        return ops.where(mask, x + value if accumulate else value, x)
    arranged = _Arrangement(x, indices)
    rank = len(arranged.result_order)
    values = values.reshape(((1,) * rank + values.shape)[values.rank :]).permute(_inverse(arranged.result_order))
    updated = emit("index_put.hacked_twin", x.permute(arranged.order), arranged.tensors, values, accumulate)
    return updated.permute(_inverse(arranged.order))


@rule("aten.scatter.value")
def scatter_value(x: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    return emit("scatter.src", x, dim, index, ops.full(index.shape, value, x.dtype))


@rule("aten.scatter_add")
def scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return emit("scatter_reduce.two", x, dim, index, source, "sum", True)


@rule("aten.scatter.reduce", "aten.scatter.value_reduce")
def scatter_combining(x: Tensor, dim: int, index: Tensor, source: Operand, kind: str) -> Tensor:
    source = source if isinstance(source, Tensor) else ops.full(index.shape, source, x.dtype)
    return emit("scatter_reduce.two", x, dim, index, source, "sum" if kind == "add" else "prod", True)


@rule("aten.scatter_reduce.two")
def scatter_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, kind: str, include_self: bool) -> Any:
    if include_self and kind != "mean":
        return NotImplemented
    if not include_self:
        x = scatter_value(x, dim, index, {"prod": 1, "amax": x.dtype.lowest, "amin": x.dtype.highest}.get(kind, 0))
    if kind != "mean":
        return emit("scatter_reduce.two", x, dim, index, source, kind, True)
    ones = ops.full(index.shape, 1, x.dtype)
    counts = ops.maximum(scatter_add(ops.full(x.shape, int(include_self), x.dtype), dim, index, ones), 1)
    total = scatter_add(x, dim, index, source)
    return total / counts if x.dtype.is_float else total // counts
