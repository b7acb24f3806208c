"""Joins, repeats and rearranges elements."""

from collections.abc import Sequence
from typing import Any

from confluir.pi.core.arguments import require_rank, require_tensor
from confluir.pi.core.errors import require
from confluir.pi.core.execution import apply
from confluir.pi.core.ops import aten
from confluir.pi.core.sizes import demand_equal
from confluir.pi.core.symbolic import is_integer
from confluir.pi.core.tensor import Tensor
from confluir.pi.functions.views import atleast_1d, atleast_2d, atleast_3d


def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    require(isinstance(tensors, list | tuple) and len(tensors), "stack: expected a list of at least one tensor")
    dim = require_tensor(tensors[0], "stack")._axis(dim, extra=1)
    return aten.cat([require_tensor(x, "stack").unsqueeze(dim) for x in tensors], dim)


def hstack(tensors: Sequence[Tensor]) -> Tensor:
    return aten.cat(atleast_1d(tensors), int(tensors[0].ndim > 1))


def vstack(tensors: Sequence[Tensor]) -> Tensor:
    return aten.cat(atleast_2d(tensors), 0)


def dstack(tensors: Sequence[Tensor]) -> Tensor:
    return aten.cat(atleast_3d(tensors), 2)


def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    return aten.cat([x.reshape(x.numel(), 1) if x.ndim < 2 else x for x in tensors], 1)


def tile(input: Tensor, *dims: Any, **named: Any) -> Tensor:
    dims = dims or (named.pop("dims"),)
    counts = dims if is_integer(dims[0]) else dims[0]
    return input.repeat([1] * (input.ndim - len(counts)) + list(counts), **named)


def repeat_interleave(input: Tensor, repeats: Any = None, dim: int | None = None, *, output_size: Any = None) -> Tensor:
    if repeats is None:
        input, repeats = aten.arange(input.size(0), dtype=input.dtype), input
    input, dim = (input.flatten(), 0) if dim is None else (input, input._axis(dim))
    if isinstance(repeats, Tensor):
        counts = repeats.flatten().expand(input.shape[dim])
        return input.index_select(dim, apply("repeat_interleave.Tensor", counts, output_size))
    before, after = input.shape[: dim + 1], input.shape[dim + 1 :]
    spread = input.unsqueeze(dim + 1).expand([*before, repeats, *after])
    return spread.clone().view([*before[:-1], before[-1] * repeats, *after])


def fliplr(input: Tensor) -> Tensor:
    return input.flip(1)


def flipud(input: Tensor) -> Tensor:
    return input.flip(0)


def rot90(input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    first, second = dims
    if k % 2:
        return input.flip(second if k % 4 == 1 else first).transpose(first, second)
    return input.flip(dims) if k % 4 else input.clone()


def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    before = max(offset, 0)
    row = aten.constant_pad_nd(input, [before, abs(offset) - before]).unsqueeze(-2)
    steps = aten.arange(row.shape[-1])
    return row.where(steps - steps.unsqueeze(1) == offset, False).movedim((-2, -1), (dim1, dim2))


def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    require_rank(input, (1, 2), "diag")
    return diag_embed(input, diagonal) if input.ndim == 1 else input.diagonal(diagonal).clone()


def diagflat(input: Tensor, offset: int = 0) -> Tensor:
    return diag_embed(input.flatten(), offset)


def diff(input: Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    x = aten.cat([part for part in (prepend, input, append) if part is not None] if n else [input], dim)
    for _ in range(n):
        later, earlier = aten.slice(x, dim, 1, None), aten.slice(x, dim, None, -1)
        x = later ^ earlier if x.dtype.kind == "bool" else later - earlier
    return x


def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    *batch, channels, height, width = input.shape
    r, first = upscale_factor, len(batch)
    demand_equal(channels % (r * r), 0, "pixel_shuffle: what the squared factor leaves of the channels")
    x = input.reshape([*batch, channels // (r * r), r, r, height, width])
    x = x.permute([*range(first + 1), first + 3, first + 1, first + 4, first + 2])
    return x.contiguous().view([*batch, channels // (r * r), height * r, width * r]).clone()


def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    *batch, channels, height, width = input.shape
    r, first = downscale_factor, len(batch)
    for size in (height, width):
        demand_equal(size % r, 0, "pixel_unshuffle: what the factor leaves of the height and width")
    x = input.reshape([*batch, channels, height // r, r, width // r, r])
    x = x.permute([*range(first + 1), first + 2, first + 4, first + 1, first + 3])
    return x.contiguous().view([*batch, channels * r * r, height // r, width // r]).clone()


def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    return input.unflatten(1, [groups, -1]).transpose(1, 2).flatten(1, 2).clone()
