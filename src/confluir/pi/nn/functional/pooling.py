"""Pools in one to three dimensions."""

from typing import Any

from confluir.pi.core.arguments import require_rank
from confluir.pi.core.errors import require
from confluir.pi.core.ops import aten
from confluir.pi.core.sizes import Size
from confluir.pi.core.symbolic import demand, unwrap
from confluir.pi.core.tensor import Tensor
from confluir.pi.nn.functional.sizes import each, for_each_rank


def _window(x: Tensor, rank: int, kernel_size: Any, stride: Any, padding: Any) -> list[tuple[Any, ...]]:
    require_rank(x, [rank + 1, rank + 2], "the input of a pool")
    size, margins = each(kernel_size, rank, "kernel_size"), each(padding, rank, "padding")
    steps = size if stride is None or stride in ([], ()) else each(stride, rank, "stride")
    require(all(n > 0 for n in (*size, *steps)), "the kernel_size and stride of a pool must be positive")
    fits = all(0 <= margin <= n // 2 for margin, n in zip(margins, size, strict=True))
    require(fits, f"a pool's padding must be from 0 to half the kernel_size, got {padding} for {kernel_size}")
    return [size, steps, margins]


def _max_pool(rank: int) -> Any:
    def pool(
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        op = getattr(aten, f"max_pool{rank}d{'_with_indices' * return_indices}")
        return op(
            input, *_window(input, rank, kernel_size, stride, padding), each(dilation, rank, "dilation"), ceil_mode
        )

    return pool


def _avg_pool(rank: int) -> Any:
    def pool(
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        require(divisor_override != 0, "divisor_override cannot be 0")
        settings = [ceil_mode, count_include_pad, *[divisor_override] * (divisor_override is not None)]
        return getattr(aten, f"avg_pool{rank}d")(input, *_window(input, rank, kernel_size, stride, padding), *settings)

    return pool


def _lp_pool(rank: int) -> Any:
    def pool(input: Tensor, norm_type: float, kernel_size: Any, stride: Any = None, ceil_mode: bool = False) -> Tensor:
        mean = _avg_pool(rank)(input**norm_type, kernel_size, stride, 0, ceil_mode)
        return (mean * Size(each(kernel_size, rank, "kernel_size")).numel()) ** (1 / norm_type)

    return pool


def _counts(x: Tensor, rank: int, output_size: Any) -> list[Any]:
    require_rank(x, [rank + 1, rank + 2], "the input of a pool")
    for size in x.shape[-rank:]:
        demand(unwrap(size - 1), f"a size of {size} to be at least 1, to pool over")
    wanted = each(output_size, rank, "output_size")
    return [own if count is None else count for count, own in zip(wanted, x.shape[-rank:], strict=True)]


def _adaptive_avg_pool(rank: int) -> Any:
    def pool(input: Tensor, output_size: Any) -> Tensor:
        counts = _counts(input, rank, output_size)
        if all(unwrap(count) == 1 for count in counts):
            return input.mean(list(range(-rank, 0)), keepdim=True)
        return getattr(aten, f"adaptive_avg_pool{rank}d")(input, counts)

    return pool


def _adaptive_max_pool(rank: int) -> Any:
    def pool(input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
        counts = _counts(input, rank, output_size)
        if rank == 1:
            values, indices = (x.squeeze(-2) for x in aten.adaptive_max_pool2d(input.unsqueeze(-2), [1, *counts]))
        else:
            values, indices = getattr(aten, f"adaptive_max_pool{rank}d")(input, counts)
        return (values, indices) if return_indices else values

    return pool


def _max_unpool(rank: int) -> Any:
    def unpool(
        input: Tensor, indices: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, output_size: Any = None
    ) -> Tensor:
        rows = zip(input.shape[-rank:], *_window(input, rank, kernel_size, stride, padding), strict=True)
        natural = [(n - 1) * step + size - 2 * margin for n, size, step, margin in rows]
        sizes = Size(natural if output_size is None else output_size[-rank:])
        planes = input.new_zeros([*input.shape[:-rank], sizes.numel()])
        return planes.scatter(-1, indices.flatten(-rank), input.flatten(-rank)).unflatten(-1, sizes)

    return unpool


max_pool1d, max_pool2d, max_pool3d = for_each_rank(_max_pool)
avg_pool1d, avg_pool2d, avg_pool3d = for_each_rank(_avg_pool)
lp_pool1d, lp_pool2d, lp_pool3d = for_each_rank(_lp_pool)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = for_each_rank(_adaptive_avg_pool)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = for_each_rank(_adaptive_max_pool)
max_unpool1d, max_unpool2d, max_unpool3d = for_each_rank(_max_unpool)
