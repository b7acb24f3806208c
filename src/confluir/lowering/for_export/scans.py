"""Scans in log(n) steps, each of which combines a tensor with a shifted copy of itself."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from confluir import dtypes
from confluir.errors import UnsupportedError
from confluir.ir import ops
from confluir.ir.tensor import Tensor, emit

Combine = Callable[[Tensor, Tensor], Tensor]


def static_length(x: Tensor, dim: int) -> int:
    if not isinstance(length := x.shape[dim] if x.rank else 1, int):
        raise UnsupportedError("not along a dimension of dynamic size")
    return length


def scan(combine: Combine, x: Tensor, dim: int, *_: Any) -> Tensor:
    length = static_length(x, dim)
    for shift in (1 << step for step in range((length - 1).bit_length())):
        later = combine(x.narrow(dim, 0, length - shift), x.narrow(dim, shift, length - shift))
        x = ops.cat([x.narrow(dim, 0, shift), later], dim)
    return x


def _running_extreme(combine: Combine, x: Tensor, dim: int) -> list[Tensor]:
    """The index is the latest at which the extreme was met."""
    if x.rank == 0:
        return [x, ops.full((), 0, dtypes.int64)]
    best = scan(combine, x, dim)
    return [best, scan(ops.maximum, ops.positions(x, dim).where((x == best) | ops.isnan(x), 0), dim)]


NOT_FOR_UPSTREAM = {"logcumsumexp": partial(scan, partial(emit, "logaddexp"))}  # its exponentials overflow
RULES: dict[str, Callable[..., Any]] = {
    "cumprod": partial(scan, operator.mul),
    "cummax": partial(_running_extreme, ops.maximum),
    "cummin": partial(_running_extreme, ops.minimum),
    **NOT_FOR_UPSTREAM,
}
