"""Padding, interpolation and sampling."""

import math
from collections.abc import Sequence
from typing import Any

from confluir.lowering.composites.affine_grid import affine_grid as grid_of
from confluir.pi.core.arguments import require_rank, require_tensor
from confluir.pi.core.errors import require, require_one_of
from confluir.pi.core.ops import aten
from confluir.pi.core.sizes import demand_equal, sym_max, sym_min
from confluir.pi.core.symbolic import demand, unwrap
from confluir.pi.core.tensor import Tensor
from confluir.pi.nn.functional import pooling
from confluir.pi.nn.functional.sizes import each

_BLENDING = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}


def _padded_along(x: Tensor, dim: int, before: Any, after: Any, mode: str) -> Tensor:
    if mode == "circular":  # which alone crops first
        x = x.narrow(dim, sym_max(-before, 0), x.shape[dim] + sym_min(before, 0) + sym_min(after, 0))
        before, after = sym_max(before, 0), sym_max(after, 0)
    size = x.shape[dim]
    positions = aten.arange(size + before + after) - before
    if mode == "replicate":
        return x.index_select(dim, positions.clamp(0, size - 1))
    limit = size - (mode == "reflect")
    demand(unwrap(limit - sym_max(before, after)), f"{mode} padding of at most {limit}, got {before} and {after}")
    return x.index_select(dim, positions % size if mode == "circular" else limit - (limit - positions.abs()).abs())


def pad(input: Tensor, pad: Sequence[Any], mode: str = "constant", value: Any = None) -> Tensor:
    require_one_of("mode", mode, ["constant", "reflect", "replicate", "circular"])
    if mode == "constant":
        return aten.constant_pad_nd(input, pad, 0 if value is None else value)
    require(not value, f"{mode} padding takes no value")
    require(len(pad) in (2, 4, 6), f"{mode} padding takes two amounts for each of one to three dimensions")
    require_rank(input, [len(pad) // 2 + 1, len(pad) // 2 + 2], f"{mode} padding with {len(pad)} amounts")
    result = input
    for dim, amounts in enumerate(zip(pad[::2], pad[1::2], strict=True), 1):
        result = (
            result if all(unwrap(amount) == 0 for amount in amounts) else _padded_along(result, -dim, *amounts, mode)
        )
    return input.clone() if result is input else result


def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    require_one_of("mode", mode, ["nearest", "nearest-exact", "area", *_BLENDING])
    require_rank(input, [_BLENDING[mode] + 2] if mode in _BLENDING else [3, 4, 5], f"{mode} interpolation")
    require((size is None) != (scale_factor is None), "interpolate takes either size or scale_factor")
    require(size is None or not recompute_scale_factor, "recompute_scale_factor has no meaning with a size")
    require(align_corners is None or mode in _BLENDING, f"align_corners has no meaning in the mode {mode!r}")
    require(not antialias or _BLENDING.get(mode) == 2, "antialias needs the mode 'bilinear' or 'bicubic'")
    rank = input.ndim - 2
    factors = None if scale_factor is None else [float(factor) for factor in each(scale_factor, rank, "scale_factor")]
    if factors and (recompute_scale_factor or mode == "area"):
        size, factors = [math.floor(n * factor) for n, factor in zip(input.shape[2:], factors, strict=True)], None
    sizes = None if size is None else each(size, rank, "size")
    if mode == "area":
        return getattr(pooling, f"adaptive_avg_pool{rank}d")(input, sizes)
    name = f"upsample_{mode.replace('-', '_')}{rank}d{'_aa' * antialias}"
    op = getattr(aten, f"_{name}" if antialias or mode == "nearest-exact" else name).vec
    return op(input, sizes, bool(align_corners), factors) if mode in _BLENDING else op(input, sizes, factors)


def upsample(
    input: Tensor, size: Any = None, scale_factor: Any = None, mode: str = "nearest", align_corners: Any = None
) -> Any:
    return interpolate(input, size, scale_factor, mode, align_corners)


def grid_sample(
    input: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Tensor:
    modes, paddings = ["bilinear", "nearest", "bicubic"], ["zeros", "border", "reflection"]
    require_one_of("mode", mode, modes)
    require_one_of("padding_mode", padding_mode, paddings)
    require_rank(input, [4] if mode == "bicubic" else [4, 5], "grid_sample")
    require_rank(grid, [input.ndim], "grid")
    demand_equal(grid.shape[-1], input.ndim - 2, "the last size of the grid")
    demand_equal(grid.shape[0], input.shape[0], "the batch size of the grid")
    return aten.grid_sampler(input, grid, modes.index(mode), paddings.index(padding_mode), bool(align_corners))


def affine_grid(theta: Tensor, size: Sequence[Any], align_corners: bool | None = None) -> Tensor:
    rank = len(size) - 2
    require(require_tensor(theta).shape[1:] == (rank, rank + 1), f"theta {theta._summary} does not fit the size {size}")
    return grid_of(theta, size[2:], bool(align_corners), lambda count: aten.arange(count).to(theta.dtype.wide), sym_max)
