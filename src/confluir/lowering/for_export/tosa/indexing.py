"""Gathers and scatters. TOSA's own scatter forbids repeated indices and cannot combine, so each place looks for its
updates instead, at a cost of places times updates.
"""

from collections.abc import Callable, Sequence
from typing import Any

from confluir import dtypes
from confluir.formula import Size, product
from confluir.ir import ops, shapes
from confluir.ir.context import create
from confluir.ir.tensor import Tensor, emit
from confluir.ir.types import builtin_tensor_type
from confluir.lowering.for_export.indexing import put_rows


def _view(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """Upstream wants constant sizes, of which one may be left open."""
    if sum(not isinstance(size, int) for size in shape) != 1 or 0 in shape:
        return emit("view", x, shape)
    result = emit("view", x, [size if isinstance(size, int) else -1 for size in shape])
    return Tensor(result.value, shape, x.dtype)


def _slice(x: Tensor, dim: int, start: Size | None, end: Size | None, step: Size) -> Any:
    """TOSA's has no step. Upstream would gather, with a table of every index."""
    if step == 1 or not all(isinstance(size, int) for size in (*x.shape, step)):
        return NotImplemented
    dim, (first, length) = x.axis(dim), shapes.slice_bounds(x.shape[dim], start, end, step)
    if length == 1:
        return x.narrow(dim, first, 1)
    before, after = product(x.shape[:dim]), product(x.shape[dim + 1 :])
    rows = x.reshape([before, x.shape[dim], after]).narrow(1, first, (length - 1) * step + 1)
    steps = ops.pad(rows, [0, 0], [step - 1, 0]).reshape([before, length, step, after])
    return steps.narrow(2, 0, 1).reshape(shapes.replaced(x.shape, dim, length))


def _embedding(table: Tensor, positions: Tensor, *_: Any) -> Any:
    """Upstream narrows the indices to 32 bits, which TOSA does not allow for a table of 64."""
    if table.dtype is not dtypes.int64:
        return NotImplemented
    operands = table.unsqueeze(0), positions.to(dtypes.int64).reshape([1, positions.numel])
    shape = [1, positions.numel, table.shape[1]]
    taken = create("tosa.gather", builtin_tensor_type(shape, table.dtype), [x.to_mlir() for x in operands])
    return Tensor(taken, shape, table.dtype).reshape([*positions.shape, table.shape[1]])


def _scattered(table: Tensor, positions: Tensor, updates: Tensor, kind: str) -> Tensor:
    """Of `[..., rows, width]`, by `[..., count]` and `[..., count, width]`. The last of several plain updates wins."""
    hits = positions.unsqueeze(-2) == ops.arange(table.shape[-2]).unsqueeze(-1)
    if not kind:
        last = ops.positions(hits, -1).to(dtypes.int32).where(hits, -1).amax(-1, keepdim=True)
        if table.rank == 2:
            return emit("index_select", updates, 0, ops.maximum(last, 0)).where(last >= 0, table)
        return emit("gather", updates, -2, ops.maximum(last, 0).expand(table.shape)).where(last >= 0, table)
    start = {"sum": 0, "prod": 1, "amax": table.dtype.lowest, "amin": table.dtype.highest}[kind]
    terms = ops.cat([table.unsqueeze(-2), updates.unsqueeze(-3).where(hits.unsqueeze(-1), start)], -2)
    return (emit("prod.dim_int", terms, -2) if kind == "prod" else getattr(terms, kind)(-2)).to(table.dtype)


def _scatter(x: Tensor, dim: int, index: Tensor, source: Tensor, kind: str = "", *_: Any) -> Tensor:
    rows, index, source = (part.reshape(part.shape or [1]).transpose(dim, -1) for part in (x, index, source))
    for axis, size in enumerate(index.shape):
        source = source.narrow(axis, 0, size)
    missing = [full - size for full, size in zip(rows.shape[:-1], index.shape, strict=False)] + [0]
    index, source = (ops.pad(part, [0] * rows.rank, missing, fill) for part, fill in ((index, -1), (source, 0)))
    result = _scattered(rows.unsqueeze(-1), index, source.to(x.dtype).unsqueeze(-1), kind)
    return result.reshape(rows.shape).transpose(dim, -1).reshape(x.shape)


RULES: dict[str, Callable[..., Any]] = {
    "view": _view,
    "slice.Tensor": _slice,
    "embedding": _embedding,
    "scatter.src": _scatter,
    "scatter_reduce.two": _scatter,
    "index_put.hacked_twin": lambda *operands: put_rows(_scattered, *operands),
}
