"""The normalization layers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from confluir.errors import UnsupportedError
from confluir.formula import product
from confluir.frontends.onnx.builder import tensor
from confluir.frontends.onnx.ops.windows import Slide, patches
from confluir.frontends.onnx.registry import converts
from confluir.frontends.onnx.tensors import dtype_of
from confluir.ir import ops
from confluir.ir.tensor import Tensor, emit


def _per_channel(x: Tensor, *parameters: Tensor) -> list[Tensor]:
    return [parameter.reshape(x.shape[1:2]) for parameter in parameters]


@converts("BatchNormalization")
def batch_norm(
    x: Tensor,
    *parameters: Tensor,
    epsilon: float,
    momentum: float,
    outputs: int,
    version: int,
    is_test: int = 0,
    spatial: int = 1,
    training_mode: int = 0,
) -> Any:
    if version < 14 and outputs > 1:
        raise UnsupportedError("its training mode is only supported from opset 14 on")
    # Without `spatial`, each element of a sample is a channel.
    samples = x if spatial and x.rank > 1 else x.reshape([x.shape[0], product(x.shape[1:])])
    scale, bias, *running = _per_channel(samples, *parameters)
    current = running
    if training_mode:
        current = emit("var_mean.correction", ops.widen(samples), [0, *range(2, samples.rank)], 0, False)[::-1]
    result = emit("batch_norm", samples, scale, bias, *current, False, 1 - momentum, epsilon, False).reshape(x.shape)
    pairs = zip(running, current, strict=True) if training_mode else ()
    return result, *((ops.widen(old) * momentum + new * (1 - momentum)).to(old.dtype) for old, new in pairs)


@converts("LayerNormalization", early=True)
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    outputs: int,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    shape = x.shape[x.axis(axis) :]
    if outputs == 1 and all(parameter is None or parameter.shape == shape for parameter in (scale, bias)):
        return emit("layer_norm", x, shape, scale, bias, epsilon, False)
    result, *statistics = emit("native_layer_norm", ops.widen(x), shape, scale, bias, epsilon)
    return result.reshape(x.shape).to(x.dtype), *(part.to(dtype_of(stash_type)) for part in statistics)


@converts("RMSNormalization")
def rms_norm(x: Tensor, scale: Tensor, *, axis: int, epsilon: float, stash_type: int) -> Tensor:
    return emit("rms_norm", ops.widen(x), x.shape[x.axis(axis) :], scale, epsilon).reshape(x.shape).to(scale.dtype)


@converts("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    scale, bias = (part.reshape([*part.shape, *[1] * (x.rank - 2)]) for part in _per_channel(x, scale, bias))
    return emit("native_layer_norm", x, x.shape[2:], scale, bias, epsilon)[0]


@converts("GroupNormalization")
def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float, num_groups: int, version: int, stash_type: int = 1
) -> Tensor:
    if version < 21:  # one value for each group
        scale, bias = (
            part.reshape([num_groups, 1]).expand([num_groups, x.shape[1] // num_groups]) for part in (scale, bias)
        )
    return emit("group_norm", x, num_groups, *_per_channel(x, scale, bias), epsilon, False)


@converts("MeanVarianceNormalization", early=True)
def mean_variance_norm(
    x: Tensor,
    *,
    version: int | None,
    across_channels: int = 0,
    axes: Sequence[int] = (0, 2, 3),
    epsilon: float = 1e-9,
    normalize_variance: int = 1,
) -> Tensor:
    """ONNX's function subtracts the squared mean from the mean square, which cancels. Early opsets have no epsilon."""
    wide = ops.widen(x)
    variance, mean = emit("var_mean.correction", wide, x.axes(None if across_channels else axes), 0, True)
    deviation = variance.sqrt() + (epsilon if version else 0)
    return ((wide - mean) / deviation if normalize_variance else wide - mean).to(x.dtype)


@converts("ImageScaler")
def scale_image(x: Tensor, *, bias: list[float], scale: float = 1) -> Tensor:
    shifts = tensor(np.array(bias, np.float32)).reshape([x.shape[1], *[1] * (x.rank - 2)])
    return (ops.widen(x) * scale + shifts).to(x.dtype)


@converts("LpNormalization")
def lp_norm(x: Tensor, *, axis: int, p: int) -> Tensor:
    norm = emit("linalg_vector_norm", ops.widen(x), p, [axis], True)
    return (ops.widen(x) / norm).where(norm != 0, 0).to(x.dtype)


@converts("LRN")
def local_response_norm(x: Tensor, *, alpha: float, beta: float, bias: float, size: int) -> Tensor:
    if size < 1:
        raise ValueError(f"its size is {size}")
    wide, neighbours = ops.widen(x), Slide(x.shape[1], size, 1, 1, (size - 1) // 2, size // 2)
    energy = patches((wide * wide).transpose(1, -1), [neighbours]).sum(-1).transpose(1, -1)
    return (wide * (energy * (alpha / size) + bias) ** -beta).to(x.dtype)
