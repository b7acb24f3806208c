"""Statistics, norms and distances."""

import math
from typing import Any, NamedTuple

from confluir.pi.core.arguments import require_rank, require_tensor
from confluir.pi.core.errors import Refused, require
from confluir.pi.core.execution import apply
from confluir.pi.core.ops import aten
from confluir.pi.core.overloads import promoted
from confluir.pi.core.tensor import Tensor
from confluir.pi.functions.views import broadcast_tensors


class Extremes(NamedTuple):
    min: Tensor
    max: Tensor


def _spread(op: Any, x: Tensor, dim: Any, unbiased: bool | None, keepdim: bool, correction: Any) -> Any:
    if isinstance(dim, bool):  # as in `x.std(False)`
        dim, unbiased = None, dim
    return op.correction(x, dim, correction=correction if unbiased is None else int(unbiased), keepdim=keepdim)


def var(input: Tensor, dim: Any = None, unbiased: Any = None, keepdim: bool = False, *, correction: Any = 1) -> Tensor:
    return _spread(aten.var, input, dim, unbiased, keepdim, correction)


def std(input: Tensor, dim: Any = None, unbiased: Any = None, keepdim: bool = False, *, correction: Any = 1) -> Tensor:
    return _spread(aten.std, input, dim, unbiased, keepdim, correction)


def var_mean(
    input: Tensor, dim: Any = None, unbiased: Any = None, keepdim: bool = False, *, correction: Any = 1
) -> Any:
    return _spread(aten.var_mean, input, dim, unbiased, keepdim, correction)


def std_mean(
    input: Tensor, dim: Any = None, unbiased: Any = None, keepdim: bool = False, *, correction: Any = 1
) -> Any:
    return _spread(aten.std_mean, input, dim, unbiased, keepdim, correction)


def aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Extremes:
    dims: Any = [] if dim is None else dim
    return Extremes(input.amin(dims, keepdim), input.amax(dims, keepdim))


def nansum(input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    return input.masked_fill(input.isnan(), 0).sum(dim, keepdim, dtype=dtype)


def nanmean(input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    return nansum(input, dim, keepdim, dtype=dtype) / (~input.isnan()).sum(dim, keepdim)


def quantile(input: Tensor, q: Any, dim: Any = None, keepdim: bool = False, *, interpolation: str = "linear") -> Tensor:
    x = input.flatten() if dim is None or not input.ndim else input.movedim(dim, -1)
    shares = q if isinstance(q, Tensor) else aten.full([], q, dtype=input.dtype)
    require(isinstance(q, Tensor) or 0 <= q <= 1, f"quantile: expected q from 0 to 1, got {q}")
    ranks = shares.flatten() * (x.shape[-1] - 1)
    below, above = (x.sort().values.index_select(-1, rank.long()) for rank in (ranks.floor(), ranks.ceil()))
    weights = {
        "linear": ranks.frac(),
        "lower": 0,
        "higher": 1,
        "midpoint": 0.5,
        "nearest": ranks.round() - ranks.floor(),
    }
    require(interpolation in weights, f"interpolation: expected one of {list(weights)}, got {interpolation!r}")
    result = below.lerp(above, weights[interpolation]).masked_fill(x.isnan().any(-1, True), math.nan).movedim(-1, 0)
    kept = input.sum(dim, keepdim).shape
    return result.reshape([*shares.shape, *kept])


def norm(input: Tensor, p: Any = "fro", dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    if p == "nuc":
        raise Refused("the nuclear norm is not supported")
    return aten.linalg_vector_norm(input, 2 if p in ("fro", None) else p, dim, keepdim, dtype=dtype)


def renorm(input: Tensor, p: Any, dim: int, maxnorm: float) -> Tensor:
    norms = norm(input, p, [axis for axis in range(input.ndim) if axis != input._axis(dim)], True)
    return input * aten.where(norms > maxnorm, maxnorm / (norms + 1e-7), 1)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    dtype = promoted(x1, x2)
    a, b = (x / norm(x, 2, dim, True).clamp_min(eps) for x in broadcast_tensors(x1.to(dtype), x2.to(dtype)))
    return (a * b).sum(dim)


def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    return norm(x1 - x2 + eps, p, -1, keepdim)


def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "use_mm_for_euclid_dist_if_necessary") -> Tensor:
    require(min(require_tensor(x).ndim for x in (x1, x2)) >= 2, "cdist: expected ranks of at least 2")
    return apply("_cdist_forward", x1, x2, float(p), None)


def trace(input: Tensor) -> Tensor:
    require_rank(input, [2], "trace")
    return input.diagonal().sum()
