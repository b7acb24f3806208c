"""The products, pools and reductions that upstream has no TOSA for."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from confluir import dtypes
from confluir.formula import Size, product
from confluir.ir import ops, shapes
from confluir.ir.inference import INFERENCE
from confluir.ir.tensor import Tensor, emit
from confluir.lowering.for_export.windows import convolved, pooled


def _matmul(a: Tensor, b: Tensor) -> Any:
    """TOSA multiplies no matrices of wide integers."""
    if a.dtype.is_float and min(a.rank, b.rank) > 1:
        return NotImplemented
    left, right = a if a.rank > 1 else a.unsqueeze(0), b if b.rank > 1 else b.unsqueeze(1)
    result = left @ right if a.dtype.is_float else (left.unsqueeze(-1) * right.unsqueeze(-3)).sum(-2).to(a.dtype)
    return result.reshape(INFERENCE["aten.matmul"](a, b).shape)


def _spread(weight: Tensor, dim: int, dilation: int) -> Tensor:
    """With zeros between its taps."""
    taps = weight.transpose(dim, -1)
    spread = ops.pad(taps.reshape([taps.numel, 1]), [0], [dilation - 1])
    spread = spread.reshape([*taps.shape[:-1], taps.shape[-1] * dilation])
    return spread.narrow(-1, 0, (taps.shape[-1] - 1) * dilation + 1).transpose(dim, -1)


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    """TOSA convolves no wide integers, and a transposed convolution has neither groups nor dilation."""
    stride, padding, dilation, transposed, extra, groups = settings
    if not transposed and x.dtype.is_float:
        return NotImplemented
    if not transposed:
        total = convolved(x, weight, shapes.windows(x.rank - 2, weight.shape[2:], stride, padding, dilation), groups)
        return total if bias is None else total + bias.reshape([*bias.shape, *[1] * (x.rank - 2)])
    for dim, window in enumerate(shapes.windows(x.rank - 2, [1], [1], [0], dilation), 2):
        weight = weight if window.dilation == 1 else _spread(weight, dim, int(window.dilation))
    geometry = stride, padding, [1] * (x.rank - 2), True, extra

    def part(whole: Tensor, dim: int, group: int) -> Tensor:
        size = whole.shape[dim] // groups
        return whole if groups == 1 else whole.narrow(dim, size * group, size)

    parts = [(part(x, 1, n), part(weight, 0, n), None if bias is None else part(bias, 0, n)) for n in range(groups)]
    return ops.cat([emit("convolution", *operands, *geometry, 1) for operands in parts], 1)


def _max_pool(rank: int, x: Tensor, *settings: Any) -> Any:
    windows = shapes.windows(rank, *settings[:4])
    if x.dtype.is_float and all(window.dilation == 1 for window in windows):
        return NotImplemented
    return pooled(ops.maximum, x, windows, x.dtype.lowest)


def _average_pool(x: Tensor, *settings: Any) -> Tensor:
    windows = shapes.windows(3, *settings[:3])
    return pooled(operator.add, x, windows, 0) / product(window.size for window in windows)


def _extreme(name: str, x: Tensor, dims: Sequence[int], keepdim: bool) -> Any:
    """MLIR's lowering of TOSA starts from a finite number, which a row of nothing but infinities would return."""
    if not x.dtype.is_float:
        return NotImplemented
    start = x.dtype.lowest if name == "amax" else x.dtype.highest
    return emit(name, x, dims, keepdim).where((x != start).to(dtypes.int32).amax(dims, keepdim) != 0, start)


def _pad(x: Tensor, amounts: Sequence[Size], value: float) -> Any:
    """TOSA's amounts may not be negative."""
    if not all(isinstance(amount, int) for amount in amounts) or all(int(amount) >= 0 for amount in amounts):
        return NotImplemented
    result = emit("constant_pad_nd", x, [max(int(amount), 0) for amount in amounts], value)
    for dim, before, after in zip(range(-1, -x.rank - 1, -1), amounts[::2], amounts[1::2], strict=False):
        result = result.narrow(dim, max(-int(before), 0), x.shape[dim] + before + after)
    return result


RULES: dict[str, Callable[..., Any]] = {
    **{f"max_pool{rank}d": partial(_max_pool, rank) for rank in (1, 2, 3)},
    **{name: partial(_extreme, name) for name in ("amax", "amin")},
    "avg_pool3d": _average_pool,
    "matmul": _matmul,
    "convolution": _convolution,
    "constant_pad_nd": _pad,
}
