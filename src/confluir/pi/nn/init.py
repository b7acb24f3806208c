"""Fills parameters in place, as `torch.nn.init` does."""

import math
from typing import Any

import numpy as np

from confluir.pi.core.errors import require, require_one_of
from confluir.pi.core.ops import aten
from confluir.pi.core.recording import computing_at_once
from confluir.pi.core.tensor import Tensor
from confluir.pi.functions.creation import eye

_GAINS = {"linear": 1, "sigmoid": 1, "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4}
_GAINS |= {f"conv{kind}{rank}d": 1 for kind in ("", "_transpose") for rank in (1, 2, 3)}
_NEGLIGIBLE_SHARE = 0.1


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    require_one_of("nonlinearity", nonlinearity, [*_GAINS, "leaky_relu"])
    return _GAINS.get(nonlinearity) or math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    require(tensor.ndim >= 2, f"only a tensor of rank 2 or more has a fan in and out, got {tensor._summary}")
    return tensor.shape[1:].numel(), tensor.shape[0] * tensor.shape[2:].numel()


@computing_at_once()
def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Any = None) -> Tensor:
    return tensor.uniform_(a, b, generator=generator)


@computing_at_once()
def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Any = None) -> Tensor:
    return tensor.normal_(mean, std, generator=generator)


@computing_at_once()
def trunc_normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0, generator: Any = None
) -> Tensor:
    require(a < b, f"trunc_normal_: expected {a} < {b}")
    low, high = (math.erf((bound - mean) / std / math.sqrt(2)) for bound in (a, b))
    if (high - low) / 2 < _NEGLIGIBLE_SHARE:  # drawing again would take too long
        shares = aten.empty(tensor.shape, dtype=float).uniform_(low, high, generator=generator)
        return tensor.copy_((shares.erfinv() * std * math.sqrt(2) + mean).clamp(a, b))
    values = normal_(aten.empty(tensor.shape), mean, std, generator).numpy()
    while count := (outside := (values < a) | (values > b)).sum():
        values[outside] = normal_(aten.empty(count), mean, std, generator).numpy()
    return tensor.copy_(Tensor._holding(values))


@computing_at_once()
def constant_(tensor: Tensor, val: float) -> Tensor:
    return tensor.fill_(val)


def ones_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 1)


def zeros_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 0)


@computing_at_once()
def eye_(tensor: Tensor) -> Tensor:
    require(tensor.ndim == 2, f"eye_: expected a matrix, got {tensor._summary}")
    return tensor.copy_(eye(*tensor.shape))


@computing_at_once()
def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    require(tensor.ndim in (3, 4, 5) and tensor.shape[0] % groups == 0, f"dirac_: {tensor._summary} is no filter bank")
    centre = tuple(size // 2 for size in tensor.shape[2:])
    zeros_(tensor)[(..., *centre)] = eye(tensor.shape[0] // groups, tensor.shape[1]).repeat(groups, 1)
    return tensor


def xavier_uniform_(tensor: Tensor, gain: float = 1.0, generator: Any = None) -> Tensor:
    bound = gain * math.sqrt(6 / (sum(_calculate_fan_in_and_fan_out(tensor)) or 1))
    return uniform_(tensor, -bound, bound, generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Any = None) -> Tensor:
    return normal_(tensor, 0, gain * math.sqrt(2 / (sum(_calculate_fan_in_and_fan_out(tensor)) or 1)), generator)


def _kaiming_std(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    require_one_of("mode", mode, ["fan_in", "fan_out"])
    return calculate_gain(nonlinearity, a) / math.sqrt(_calculate_fan_in_and_fan_out(tensor)[mode == "fan_out"] or 1)


def kaiming_uniform_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu", generator: Any = None
) -> Tensor:
    bound = math.sqrt(3) * _kaiming_std(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound, generator)


def kaiming_normal_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu", generator: Any = None
) -> Tensor:
    return normal_(tensor, 0, _kaiming_std(tensor, a, mode, nonlinearity), generator)


@computing_at_once()
def orthogonal_(tensor: Tensor, gain: float = 1, generator: Any = None) -> Tensor:
    require(tensor.ndim >= 2, f"orthogonal_: expected a rank of 2 or more, got {tensor._summary}")
    rows, columns = tensor.shape[0], tensor.shape[1:].numel()
    q, r = np.linalg.qr(normal_(aten.empty(max(rows, columns), min(rows, columns)), generator=generator).numpy())
    basis = q * np.sign(np.diag(r)) * gain  # the signs make every orthogonal matrix equally likely
    return tensor.copy_(Tensor._holding(basis.T if rows < columns else basis).reshape(tensor.shape))
