"""Softmax and the normalization layers. Upstream computes their statistics in f64; these stay in f32."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from confluir import dtypes
from confluir.errors import UnsupportedError
from confluir.formula import Size, product
from confluir.ir import ops
from confluir.ir.ops import widen
from confluir.ir.tensor import Tensor
from confluir.lowering.registry import rule
from confluir.lowering.rules.reductions import mean


def _shifted(x: Tensor, dim: int) -> Tensor:
    wide = widen(x)
    return wide - ops.peak(wide, dim, keepdim=True)


@rule("aten.softmax.int")
def softmax(x: Tensor, dim: int, dtype: int | None) -> Tensor:
    x = x if dtype is None else x.to(dtype)
    weights = _shifted(x, dim).exp()
    return (weights * (1 / weights.sum(dim, keepdim=True))).to(x.dtype)


@rule("aten.log_softmax.int")
def log_softmax(x: Tensor, dim: int, dtype: int | None) -> Tensor:
    x = x if dtype is None else x.to(dtype)
    shifted = _shifted(x, dim)
    return (shifted - shifted.exp().sum(dim, keepdim=True).log()).to(x.dtype)


rule("aten._softmax")(lambda x, dim, to_f32: softmax(widen(x) if to_f32 else x, dim, None))
rule("aten._log_softmax")(lambda x, dim, to_f32: log_softmax(widen(x) if to_f32 else x, dim, None))


@rule("aten._safe_softmax")
def safe_softmax(x: Tensor, dim: int, dtype: int | None = None) -> Tensor:
    """A row that is masked out whole gives zeros, not NaN."""
    x = x if dtype is None else x.to(dtype)
    wide = widen(x)
    peak = ops.peak(wide, dim, keepdim=True)
    weights = (wide - peak.where(peak != -np.inf, 0)).exp()
    total = weights.sum(dim, keepdim=True)
    return (weights * (1 / total.where(total != 0, 1))).to(x.dtype)


def _reciprocal_deviation(centred: Tensor, dims: Sequence[int], eps: float) -> Tensor:
    """In a second pass, after the mean: a single one would cancel badly."""
    return (mean(centred * centred, dims, True) + eps).rsqrt()


def _as_running_mean(centre: Tensor) -> Tensor:
    """Layer and group norm update theirs element by element in PyTorch, which turns an infinity into NaN."""
    return centre.where(~ops.isinf(centre), np.nan)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int = 0) -> Tensor:
    """`trailing` counts the dimensions of `x` that follow those of the parameters."""
    if weight is not None:
        x = x * weight.to(x.dtype).reshape(weight.shape + (1,) * trailing)
    return x if bias is None else x + bias.to(x.dtype).reshape(bias.shape + (1,) * trailing)


def _statistics_dtype(x: Tensor, *parameters: Tensor | None) -> dtypes.DType:
    return next((parameter.dtype for parameter in parameters if parameter is not None), x.dtype)


@rule("aten.native_layer_norm")
def native_layer_norm(
    x: Tensor, shape: Sequence[Size], weight: Tensor | None, bias: Tensor | None, eps: float
) -> list[Tensor]:
    wide, dims = widen(x), range(x.rank - len(shape), x.rank)
    centre = mean(wide, dims, True)
    centred = wide - centre
    scale = _reciprocal_deviation(centred, dims, eps)
    normalized, statistics = centred * scale, (_as_running_mean(centre), scale)
    dtype = _statistics_dtype(x, weight, bias)
    return [_affine(normalized, weight, bias).to(x.dtype), *(part.to(dtype) for part in statistics)]


rule("aten.layer_norm")(lambda *arguments: native_layer_norm(*arguments[:5])[0])


@rule("aten.rms_norm")
def rms_norm(x: Tensor, shape: Sequence[Size], weight: Tensor | None, eps: float | None) -> Tensor:
    wide = widen(x)
    eps = float(np.finfo(wide.dtype.numpy).eps) if eps is None else eps
    scale = (mean(wide * wide, range(x.rank - len(shape), x.rank), True) + eps).rsqrt()
    return _affine(wide * scale, weight, None).to(x.dtype)


@rule("aten.native_group_norm")
def native_group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, _: Size, __: Size, ___: Size, groups: int, eps: float
) -> list[Tensor]:
    (batch, channels, *spatial), wide = x.shape, widen(x)
    per_channel = [batch, channels] + [1] * len(spatial)

    def group_mean(values: Tensor) -> Tensor:
        # Summing each channel first keeps the long loops contiguous, whether the channels come first or last.
        sums = values.sum(range(2, x.rank)) if spatial else values
        return sums.reshape([batch, groups, channels // groups]).sum(2, keepdim=True) / (
            channels // groups * product(spatial)
        )

    def spread(statistic: Tensor) -> Tensor:
        return statistic.expand([batch, groups, channels // groups]).reshape(per_channel)

    centre = group_mean(wide)
    centred = wide - spread(centre)
    statistics = _as_running_mean(centre), (group_mean(centred * centred) + eps).rsqrt()
    # Subtracting again, in another spelling, costs less than storing the differences.
    offset = spread(-centre)
    result = _affine((wide + offset) * spread(statistics[1]), weight, bias, x.rank - 2)
    if weight is not None:  # PyTorch scales both terms before it adds them, which can give inf - inf
        result = ops.where(ops.isinf(weight).reshape(per_channel[1:]) & (wide * offset <= 0), np.nan, result)
    dtype = _statistics_dtype(x, weight, bias)
    return [result.to(x.dtype), *(part.reshape([x.shape[0], groups]).to(dtype) for part in statistics)]


@rule("aten.group_norm")
def group_norm(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, _: bool) -> Tensor:
    return native_group_norm(x, weight, bias, 0, 0, 0, groups, eps)[0]


@rule("aten._native_batch_norm_legit_no_training")
def frozen_batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, centre: Tensor, variance: Tensor, _: Any, eps: float
) -> list[Tensor]:
    # One multiply and add with values that depend on weights alone, so that they are computed once.
    scale = _affine((variance.to(x.dtype.wide) + eps).rsqrt(), weight, None)
    shift = _affine(-centre.to(scale.dtype) * scale, None, bias)
    nothing = ops.full([0], 0, _statistics_dtype(x, weight, bias, centre))
    return [_affine(widen(x), scale, shift, x.rank - 2).to(x.dtype), nothing, nothing]


@rule("aten._native_batch_norm_legit.no_stats")
def batch_norm_of_batch(x: Tensor, weight: Tensor | None, bias: Tensor | None, training: bool, *rest: Any) -> Any:
    if not training:
        raise UnsupportedError("outside training it needs running statistics")
    wide, dims = widen(x), [0, *range(2, x.rank)]
    centre = mean(wide, dims, True)
    statistics = centre, _reciprocal_deviation(wide - centre, dims, rest[-1])
    dtype = _statistics_dtype(x, weight, bias)
    factor = _affine(statistics[1], weight, None, x.rank - 2)
    # PyTorch scales before it subtracts. That is less accurate, so we do it only where it can give inf - inf.
    is_infinite = ops.isinf(factor)
    shift = _affine((-centre * factor).where(is_infinite, 0), None, bias, x.rank - 2)
    result = ((wide + (-centre).where(~is_infinite, 0)) * factor + shift).to(x.dtype)
    return [result, *(part.reshape(x.shape[1:2]).to(dtype) for part in statistics)]


@rule("aten.batch_norm")
def batch_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, centre: Any, variance: Any, *rest: Any) -> Any:
    training, momentum, eps, _ = rest
    if not training:
        return frozen_batch_norm(x, weight, bias, centre, variance, momentum, eps)[0]
    return batch_norm_of_batch(x, weight, bias, True, eps)[0] if centre is None and variance is None else NotImplemented
