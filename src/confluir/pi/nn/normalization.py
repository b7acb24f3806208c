"""Normalization layers."""

from collections.abc import Iterable
from typing import Any, ClassVar

from confluir import dtypes
from confluir.pi.core.arguments import require_rank
from confluir.pi.core.errors import require
from confluir.pi.core.ops import aten
from confluir.pi.core.tensor import Tensor
from confluir.pi.nn import functional as F
from confluir.pi.nn import init
from confluir.pi.nn.layer import Unary, new_parameter, shown
from confluir.pi.nn.module import Module


class _Affine(Module):
    def _set_up(self, shape: Any, has_weight: bool, has_bias: bool, device: Any, dtype: Any) -> None:
        self.register_parameter("weight", new_parameter(shape, device, dtype, wanted=has_weight))
        self.register_parameter("bias", new_parameter(shape, device, dtype, wanted=has_weight and has_bias))
        _Affine.reset_parameters(self)

    def reset_parameters(self) -> None:
        for parameter, value in ((self.weight, 1), (self.bias, 0)):
            if parameter is not None:
                init.constant_(parameter, value)


class _NormBase(_Affine):
    _ranks: ClassVar[tuple[int, ...]]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        self._set_up([num_features], affine, bias, device, dtype)
        statistics = {
            "running_mean": aten.zeros(num_features, dtype=dtype),
            "running_var": aten.ones(num_features, dtype=dtype),
            "num_batches_tracked": aten.zeros([], dtype=dtypes.int64),
        }
        for name, tensor in statistics.items():
            self.register_buffer(name, tensor if track_running_stats else None)

    def reset_running_stats(self) -> None:
        if self.track_running_stats:
            for buffer, value in ((self.running_mean, 0), (self.running_var, 1), (self.num_batches_tracked, 0)):
                init.constant_(buffer, value)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        super().reset_parameters()

    def extra_repr(self) -> str:
        return f"{self.num_features}, {shown(self, 'eps', 'momentum', 'affine', 'track_running_stats')}"


class _BatchNorm(_NormBase):
    def forward(self, input: Tensor) -> Tensor:
        require_rank(input, self._ranks, type(self).__name__)
        momentum: Any = self.momentum
        if self.training and self.track_running_stats:
            self.num_batches_tracked.add_(1)
            momentum = 1 / self.num_batches_tracked.item() if momentum is None else momentum
        running = (
            (self.running_mean, self.running_var) if self.track_running_stats or not self.training else (None, None)
        )
        uses_batch = self.training or self.running_mean is None
        return F.batch_norm(input, running[0], running[1], self.weight, self.bias, uses_batch, momentum, self.eps)


class _InstanceNorm(_NormBase):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        require_rank(input, self._ranks, type(self).__name__)
        x = input.unsqueeze(0) if input.ndim == self._ranks[0] else input
        settings = self.training or not self.track_running_stats, self.momentum or 0.0, self.eps
        result = F.instance_norm(x, self.running_mean, self.running_var, self.weight, self.bias, *settings)
        return result if x is input else result.squeeze(0)


class BatchNorm1d(_BatchNorm):
    _ranks = 2, 3


class BatchNorm2d(_BatchNorm):
    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    _ranks = (5,)


class InstanceNorm1d(_InstanceNorm):
    _ranks = 2, 3


class InstanceNorm2d(_InstanceNorm):
    _ranks = 3, 4


class InstanceNorm3d(_InstanceNorm):
    _ranks = 4, 5


class GroupNorm(_Affine):
    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        require(num_channels % num_groups == 0, f"{num_groups} groups do not divide {num_channels} channels")
        self.num_groups, self.num_channels, self.eps, self.affine = num_groups, num_channels, eps, affine
        self._set_up([num_channels], affine, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.num_groups}, {self.num_channels}, {shown(self, 'eps', 'affine')}"


class _OverLastDimensions(_Affine):
    def _configure(self, shape: Any, eps: Any, affine: bool, bias: bool, device: Any, dtype: Any) -> None:
        self.normalized_shape = tuple(shape) if isinstance(shape, Iterable) else (shape,)
        self.eps, self.elementwise_affine = eps, affine
        self._set_up(self.normalized_shape, affine, bias, device, dtype)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, {shown(self, 'eps', 'elementwise_affine')}"


class LayerNorm(_OverLastDimensions):
    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self._configure(normalized_shape, eps, elementwise_affine, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(_OverLastDimensions):
    def __init__(
        self,
        normalized_shape: Any,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self._configure(normalized_shape, eps, elementwise_affine, False, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class LocalResponseNorm(Unary, function=F.local_response_norm):
    size: int
    alpha: float = 1e-4
    beta: float = 0.75
    k: float = 1.0
