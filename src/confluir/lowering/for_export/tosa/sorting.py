"""TOSA has no sort, so this is Batcher's bitonic network: log(n)^2 / 2 rounds, each on the whole tensor."""

import math
from collections.abc import Callable
from typing import Any

from confluir import dtypes
from confluir.ir import ops
from confluir.ir.tensor import Tensor, emit
from confluir.lowering.for_export.scans import static_length


def _sort(x: Tensor, dim: int, descending: bool) -> list[Tensor]:
    if (length := static_length(x, dim)) == 1:
        return [x, ops.full(x.shape, 0, dtypes.int64)]
    rows, levels = x.transpose(dim, -1), (length - 1).bit_length()
    # Equal values keep their order, so the padding stays at the end.
    last = x.dtype.lowest if descending else math.nan if x.dtype.is_float else x.dtype.highest
    values = ops.pad(rows.reshape([rows.numel // length, length]), [0], [(1 << levels) - length], last)
    order = ops.positions(values, 1).to(dtypes.int32).expand(values.shape)
    for level in range(levels):
        for step in reversed(range(level + 1)):
            values, order = _round(values, order, 1 << step, step == level, descending)
    results = values, order.to(dtypes.int64)
    return [part.narrow(1, 0, length).reshape(rows.shape).transpose(dim, -1) for part in results]


def _round(values: Tensor, order: Tensor, half: int, is_mirrored: bool, descending: bool) -> list[Tensor]:
    """Orders each pair from the two halves of a block. The first round of a merge pairs them from the outside in."""

    def turned(x: Tensor) -> Tensor:
        return emit("flip", x, [1]) if is_mirrored and half > 1 else x

    def halves(x: Tensor) -> tuple[Tensor, Tensor]:
        blocks = x.reshape([x.numel // (2 * half), 2 * half])
        return blocks.narrow(1, 0, half), turned(blocks.narrow(1, half, half))

    (a, b), (i, j) = pairs = halves(values), halves(order)
    low, high = (b, a) if descending else (a, b)
    stays = (low < high) | ((low == high) & (i < j))
    if values.dtype.is_float:
        stays |= ops.isnan(high) & ((low == low) | (i < j))
    return [ops.cat([p.where(stays, q), turned(q.where(stays, p))], 1).reshape(values.shape) for p, q in pairs]


RULES: dict[str, Callable[..., Any]] = {"sort": _sort}
