"""Dropout in native code: torch draws one seed, and each element's fate is a hash of that and its position."""

import math
from collections.abc import Sequence
from typing import Any

import torch

_ATEN = torch.ops.aten
_BITS = 24  # as many as the numbers from torch.rand have


def _shifted(x: torch.Tensor, count: int) -> torch.Tensor:
    """A logical shift to the right; torch has no arithmetic on uint32."""
    return (x >> count) & ((1 << 32 - count) - 1)


def _mixed(x: torch.Tensor) -> torch.Tensor:
    """The finalizer of MurmurHash3, less the last step, which changes only the low bits."""
    x = (x ^ _shifted(x, 16)) * (0x85EBCA6B - (1 << 32))
    return (x ^ _shifted(x, 13)) * (0xC2B2AE35 - (1 << 32))


def _chosen(shape: Sequence[Any], probability: float) -> torch.Tensor:
    seed = torch.randint(-(1 << 31), 1 << 31, [2], dtype=torch.int32, device="cpu")
    positions = torch.arange(math.prod(shape), device="cpu").view(shape).to(torch.int32)
    # With one round, the masks for two seeds would be shifted copies of each other.
    return _shifted(_mixed(_mixed(positions + seed[0]) + seed[1]), 32 - _BITS) < round(probability * (1 << _BITS))


def _dropout(x: torch.Tensor, probability: float, train: bool | None) -> Any:
    if not x.is_cpu or not isinstance(probability, int | float):
        return NotImplemented
    if train is False or probability == 0:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = _chosen(x.shape, 1 - probability)
    return x * kept * (0 if probability == 1 else 1 / (1 - probability)), kept


def _bernoulli(x: torch.Tensor, probability: float = 0.5, *, generator: Any = None) -> Any:
    """The mask of the dropouts that take whole channels."""
    if generator is not None or not x.is_cpu or not isinstance(probability, int | float):
        return NotImplemented
    return _chosen(x.shape, probability).to(x.dtype)


def _rrelu(x: torch.Tensor, noise: Any, low: Any = 1 / 8, high: Any = 1 / 3, train: bool = False, *_: Any) -> Any:
    """It is tagged as random even when it draws nothing."""
    return NotImplemented if train else (torch.nn.functional.leaky_relu(x, (low + high) / 2), noise.clone())


def _without_example(draw: Any) -> Any:
    """Numbers that wait for no tensor can be drawn before native code starts, and so do not split it."""

    def decomposition(x: torch.Tensor, *, memory_format: Any = None, **options: Any) -> Any:
        if memory_format not in (None, torch.preserve_format) or not x.is_contiguous():
            return NotImplemented
        given = {name: value for name, value in options.items() if value is not None}
        return draw(x.shape, **{"dtype": x.dtype, "device": x.device, **given})

    return decomposition


RANDOM_DECOMPOSITIONS = {
    _ATEN.native_dropout.default: _dropout,
    _ATEN.bernoulli.p: _bernoulli,
    _ATEN.rrelu_with_noise_functional.default: _rrelu,
    _ATEN.rand_like.default: _without_example(torch.rand),
    _ATEN.randn_like.default: _without_example(torch.randn),
}
