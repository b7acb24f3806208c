"""The part of `torch.linalg` that needs no factorization."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

from confluir.pi.core.errors import Refused, require
from confluir.pi.core.symbolic import is_integer
from confluir.pi.core.tensor import Tensor


def vector_norm(x: Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    return x.norm(ord, dim, keepdim, dtype)


def norm(A: Tensor, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    dims = [dim] if is_integer(dim) else list(range(A.ndim) if dim is None else dim)
    if ord in (None, "fro") or len(dims) == 1:
        return A.norm(ord, dim, keepdim, dtype)
    require(len(dims) == 2, f"linalg.norm: expected one or two dimensions, got {len(dims)}")
    if ord == "nuc" or abs(ord) not in (1, math.inf):
        raise Refused(f"the matrix norm of order {ord!r} needs singular values, which are not supported")
    sums = A.norm(1, dims[abs(ord) != 1], True, dtype)
    return (sums.amax if ord > 0 else sums.amin)(dims, keepdim)


def matrix_norm(
    A: Tensor, ord: Any = "fro", dim: Any = (-2, -1), keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    return norm(A, ord, dim, keepdim, dtype=dtype)


def cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    return input.cross(other, dim)


def vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    return (x * y).sum(dim)


def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    return reduce(lambda a, b: a @ b, tensors)
