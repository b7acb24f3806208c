"""Activations, normalizations and products that were joined with their neighbours."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from confluir import dtypes
from confluir.errors import UnsupportedError
from confluir.frontends.onnx.ops.convolution import convolution
from confluir.frontends.onnx.ops.elementwise import ACTIVATIONS, clip
from confluir.frontends.onnx.ops.normalization import rms_norm
from confluir.frontends.onnx.ops.operands import first_inputs, plus
from confluir.frontends.onnx.ops.products import gemm
from confluir.frontends.onnx.ops.windows import Ints
from confluir.frontends.onnx.registry import converts
from confluir.ir import ops
from confluir.ir.tensor import Tensor, emit

converts("com.microsoft.Gelu", "com.microsoft.BiasGelu")(lambda x, bias=None: emit("gelu", plus(x, bias), "none"))
converts("com.microsoft.FastGelu")(lambda x, bias=None: emit("gelu", plus(x, bias), "tanh"))
converts("com.microsoft.QuickGelu")(lambda x, *, alpha=1.702: ACTIVATIONS["Swish"](x, alpha=alpha))


@converts("SimplifiedLayerNormalization")
def simplified_norm(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Any:
    power = emit("mean.dim", ops.widen(x) * ops.widen(x), list(range(x.axis(axis), x.rank)), True)
    return rms_norm(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type), (power + epsilon).rsqrt()


def _skipped(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    return plus(x, bias, skip).reshape(x.shape)


@converts("com.microsoft.SkipLayerNormalization")
def skip_norm(
    x: Tensor, skip: Tensor, scale: Tensor, shift: Any = None, bias: Any = None, *, epsilon: float = 1e-12
) -> Any:
    total = _skipped(x, skip, bias)
    statistics = emit("native_layer_norm", ops.widen(total), x.shape[-1:], None, None, epsilon)[1:]
    return emit("layer_norm", total, x.shape[-1:], scale, shift, epsilon, False), *statistics, total


@converts("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_simplified_norm(x: Tensor, skip: Tensor, scale: Tensor, bias: Any = None, *, epsilon: float = 1e-12) -> Any:
    total = _skipped(x, skip, bias)
    result, factor = simplified_norm(total, scale, epsilon=epsilon)
    return result, ops.full(factor.shape, 0, factor.dtype), factor, total


@converts("com.microsoft.EmbedLayerNormalization")
def embedding_norm(*inputs: Any, epsilon: float = 1e-12, mask_index_type: int = 1) -> Any:
    ids, segments, words, places, kinds, scale, shift, mask, positions = first_inputs(inputs, 9)
    lookups = (words, ids), (places, ops.arange(ids.shape[1]) if positions is None else positions), (kinds, segments)
    total = plus(*(emit("embedding", table, rows.to(dtypes.int64)) for table, rows in lookups if rows is not None))
    lengths = ops.full(ids.shape[:1], 0, dtypes.int32) if mask is None else (mask == 1).sum(1).to(dtypes.int32)
    return emit("layer_norm", total, total.shape[-1:], scale, shift, epsilon, False), lengths, total


@converts("com.microsoft.FusedMatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1,
    trans_a: int = 0,
    trans_b: int = 0,
    trans_batch_a: int = 0,
    trans_batch_b: int = 0,
) -> Tensor:
    def arranged(x: Tensor, flips: int, rotates: int) -> Tensor:
        x = x.permute([*range(1, x.rank - 1), 0, -1]) if rotates else x
        return x.transpose(-1, -2) if flips and x.rank > 1 else x

    result = arranged(a, trans_a, trans_batch_a) @ arranged(b, trans_b, trans_batch_b)
    return result if alpha == 1 else result * alpha


def _activated(x: Tensor, name: str, parameters: Mapping[str, float | None]) -> Tensor:
    """Each activation takes those of the parameters that it has."""
    if name in ("Relu", "Tanh", "Sigmoid"):
        return emit(name.lower(), x)
    if name not in ACTIVATIONS:
        raise UnsupportedError(f"its activation {name!r} is not supported")
    taken = inspect.signature(ACTIVATIONS[name]).parameters
    return ACTIVATIONS[name](x, **{key: item for key, item in parameters.items() if key in taken and item is not None})


@converts("com.microsoft.FusedGemm")
def fused_gemm(
    *inputs: Tensor,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
) -> Tensor:
    result = gemm(*inputs, alpha=alpha, beta=beta, trans_a=trans_a, trans_b=trans_b)
    parameters = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return _activated(result, activation, parameters) if activation else result


@converts("com.microsoft.FusedConv")
def fused_convolution(
    *inputs: Tensor,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    x, weight, bias, addend = first_inputs(inputs, 4)
    windows = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    result = plus(convolution(x, weight, bias, auto_pad=auto_pad, group=group, **windows), addend)
    if activation == "Clip":
        return clip(result, *activation_params)
    parameters = dict(zip(("alpha", "beta"), activation_params, strict=False))
    return _activated(result, activation, parameters) if activation else result
