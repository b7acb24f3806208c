"""Finds, orders and counts elements. Most results here have a size that depends on data."""

from typing import Any

from confluir.pi.core.arguments import require_tensor
from confluir.pi.core.execution import apply
from confluir.pi.core.ops import aten
from confluir.pi.core.tensor import Tensor


def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    if not as_tuple:
        return apply("nonzero", require_tensor(input))
    return apply("nonzero", input if require_tensor(input).ndim else input.reshape(1)).unbind(1)


def nonzero_numpy(input: Tensor) -> Any:
    return nonzero(input, as_tuple=True)


def argwhere(input: Tensor) -> Tensor:
    return nonzero(input)


def where(condition: Tensor, input: Any = None, other: Any = None) -> Any:
    return nonzero(condition, as_tuple=True) if input is other is None else aten.where(condition, input, other)


def argsort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Tensor:
    return aten.sort(input, dim, descending).indices


def msort(input: Tensor) -> Tensor:
    return aten.sort(input, 0).values


def _requested(results: tuple[Tensor, ...], inverse: bool, counts: bool) -> Any:
    chosen = tuple(x for x, is_wanted in zip(results, (True, inverse, counts), strict=True) if is_wanted)
    return chosen if len(chosen) > 1 else chosen[0]


def unique(
    input: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False, dim: Any = None
) -> Any:
    flags = True, return_inverse, return_counts
    results = aten._unique2(input, *flags) if dim is None else aten.unique_dim(input, dim, *flags)
    return _requested(results, return_inverse, return_counts)


def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: Any = None
) -> Any:
    return _requested(aten.unique_consecutive(input, return_inverse, return_counts, dim), return_inverse, return_counts)


def count_nonzero(input: Tensor, dim: Any = None) -> Tensor:
    return (input != 0).sum(dim)
