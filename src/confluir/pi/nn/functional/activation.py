"""Activations and dropout."""

import math
from functools import partial
from typing import Any

from confluir.pi.core.arguments import require_tensor
from confluir.pi.core.errors import require
from confluir.pi.core.execution import apply, assign, destination
from confluir.pi.core.ops import aten
from confluir.pi.core.overloads import widened
from confluir.pi.core.sizes import demand_equal
from confluir.pi.core.symbolic import unwrap
from confluir.pi.core.tensor import Tensor
from confluir.pi.functions.random import bernoulli_, exponential_, uniform_

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _result(input: Tensor, value: Tensor, inplace: bool = False) -> Tensor:
    return assign(input, value) if inplace else value.to(input.dtype)


def _wide(x: Tensor) -> Tensor:
    require(require_tensor(x).dtype.is_float, f"expected a floating-point tensor, got {x._summary}")
    return widened(x)


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    return _result(input, aten.relu(input), inplace)


def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    require(min_val <= max_val, f"hardtanh: min_val {min_val} exceeds max_val {max_val}")
    return _result(input, aten.hardtanh(input, min_val, max_val), inplace)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    return hardtanh(input, 0.0, 6.0, inplace)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    return _result(input, aten.leaky_relu(input, negative_slope), inplace)


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    require(input.dtype is weight.dtype, f"prelu: expected one dtype, got {input.dtype} and {weight.dtype}")
    if unwrap(weight.numel()) != 1:
        demand_equal(weight.numel(), input.shape[1] if input.ndim > 1 else 1, "prelu: the number of weights")
    return input.where(input > 0, input * weight.reshape([-1, *[1] * (input.ndim - 2)] if input.ndim else []))


def rrelu(
    input: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, inplace: bool = False
) -> Any:
    if not training:
        return leaky_relu(input, (lower + upper) / 2, inplace)
    return _result(input, input.where(input > 0, input * uniform_(aten.empty_like(input), lower, upper)), inplace)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    return _result(input, aten.elu(input, alpha), inplace)


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    return _result(input, aten.elu(input, _SELU_ALPHA, _SELU_SCALE), inplace)


def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    require(alpha != 0, "celu: alpha cannot be 0")
    return _result(input, aten.elu(input, alpha, 1, 1 / alpha), inplace)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    return aten.gelu(input, approximate=approximate)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    return _result(input, aten.silu(input), inplace)


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    x = _wide(input)
    scaled = x if beta == 1 else x * beta
    smooth = scaled.exp().log1p()
    return _result(input, x.where(scaled > threshold, smooth if beta == 1 else smooth / beta))


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    x = _wide(input)
    return _result(input, x * softplus(x).tanh(), inplace)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    return _result(input, (_wide(input) + 3).clamp(0, 6) / 6, inplace)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    x = _wide(input)
    return _result(input, x * (x + 3).clamp(0, 6) / 6, inplace)


def sigmoid(input: Tensor) -> Tensor:
    return aten.sigmoid(input)


def tanh(input: Tensor) -> Tensor:
    return aten.tanh(input)


def logsigmoid(input: Tensor) -> Tensor:
    x = _wide(input)
    return _result(input, x.clamp_max(0) - (-x.abs()).exp().log1p())


def softsign(input: Tensor) -> Tensor:
    return input / (input.abs() + 1)


def tanhshrink(input: Tensor) -> Tensor:
    return input - input.tanh()


def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    return input.masked_fill(_wide(input).abs() <= lambd, 0)


def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    require(lambd >= 0, f"softshrink: lambd must be at least 0, got {lambd}")
    return _result(input, _wide(input) - _wide(input).clamp(-lambd, lambd))


def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    return _result(input, input.masked_fill(input <= threshold, value), inplace)


def glu(input: Tensor, dim: int = -1) -> Tensor:
    size = require_tensor(input).size(dim)
    demand_equal(size % 2, 0, "glu: what halving the dimension leaves over")
    values, gates = _wide(input).split([size // 2] * 2, dim)
    return _result(input, values * gates.sigmoid())


def _softmax_dim(x: Tensor, dim: int | None) -> int:
    return int(require_tensor(x).ndim not in (0, 1, 3)) if dim is None else dim


def softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None) -> Tensor:
    return aten.softmax(input, _softmax_dim(input, dim), dtype)


def softmin(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None) -> Tensor:
    return softmax(-input, dim, dtype=dtype)


def log_softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None) -> Tensor:
    return aten.log_softmax(input, _softmax_dim(input, dim), dtype)


def gumbel_softmax(logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1) -> Tensor:
    soft = softmax((logits - exponential_(aten.empty_like(logits)).log()) / tau, dim)
    return aten.zeros_like(soft).scatter(dim, soft.argmax(dim, True), 1) if hard else soft


def _is_active(p: float, training: bool) -> bool:
    require(0 <= p <= 1, f"the probability of dropout must lie between 0 and 1, got {p}")
    return training and p > 0


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if not _is_active(p, training):
        return require_tensor(input)
    if destination([require_tensor(input)]):
        return _result(input, apply("dropout", input, float(p), True, types=[input._type]), inplace)
    return _result(input, input * bernoulli_(aten.empty_like(input), 1 - p) / (1 - p or 1), inplace)


def _channel_dropout(x: Tensor, p: float, training: bool, inplace: bool, channel_dims: int) -> Tensor:
    if not _is_active(p, training):
        return require_tensor(x)
    mask = x.new_ones([*x.shape[:channel_dims], *[1] * (x.ndim - channel_dims)])
    return _result(x, x * dropout(mask, p), inplace)


def dropout1d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return _channel_dropout(input, p, training, inplace, input.ndim - 1)


def dropout2d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return _channel_dropout(input, p, training, inplace, 2)


def dropout3d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return _channel_dropout(input, p, training, inplace, input.ndim - 3)


def alpha_dropout(input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False) -> Tensor:
    if not _is_active(p, training):
        return require_tensor(input)
    floor = -_SELU_ALPHA * _SELU_SCALE
    scale = 1 / math.sqrt((1 - p) * (1 + p * floor**2)) if p < 1 else 0
    dropped = input.masked_fill(dropout(aten.ones_like(input), p) == 0, floor)
    return _result(input, (dropped - floor * p) * scale, inplace)


relu_, elu_, leaky_relu_, hardtanh_ = (partial(f, inplace=True) for f in (relu, elu, leaky_relu, hardtanh))
