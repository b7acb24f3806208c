"""Pools."""

from typing import Any

from confluir.pi.core.tensor import Tensor
from confluir.pi.nn import functional as F
from confluir.pi.nn.layer import Configured, Unary


class _Pool(Unary):
    kernel_size: Any
    stride: Any = None
    padding: Any = 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.stride = self.kernel_size if self.stride is None else self.stride


class _MaxPool(_Pool):
    dilation: Any = 1
    return_indices: bool = False
    ceil_mode: bool = False


class MaxPool1d(_MaxPool, function=F.max_pool1d):
    pass


class MaxPool2d(_MaxPool, function=F.max_pool2d):
    pass


class MaxPool3d(_MaxPool, function=F.max_pool3d):
    pass


class _AvgPool(_Pool):
    ceil_mode: bool = False
    count_include_pad: bool = True


class AvgPool1d(_AvgPool, function=F.avg_pool1d):
    pass


class AvgPool2d(_AvgPool, function=F.avg_pool2d):
    divisor_override: int | None = None


class AvgPool3d(_AvgPool, function=F.avg_pool3d):
    divisor_override: int | None = None


class _LPPool(Unary):
    norm_type: float
    kernel_size: Any
    stride: Any = None
    ceil_mode: bool = False


class LPPool1d(_LPPool, function=F.lp_pool1d):
    pass


class LPPool2d(_LPPool, function=F.lp_pool2d):
    pass


class LPPool3d(_LPPool, function=F.lp_pool3d):
    pass


class _AdaptiveAvgPool(Unary):
    output_size: Any


class AdaptiveAvgPool1d(_AdaptiveAvgPool, function=F.adaptive_avg_pool1d):
    pass


class AdaptiveAvgPool2d(_AdaptiveAvgPool, function=F.adaptive_avg_pool2d):
    pass


class AdaptiveAvgPool3d(_AdaptiveAvgPool, function=F.adaptive_avg_pool3d):
    pass


class _AdaptiveMaxPool(Unary):
    output_size: Any
    return_indices: bool = False


class AdaptiveMaxPool1d(_AdaptiveMaxPool, function=F.adaptive_max_pool1d):
    pass


class AdaptiveMaxPool2d(_AdaptiveMaxPool, function=F.adaptive_max_pool2d):
    pass


class AdaptiveMaxPool3d(_AdaptiveMaxPool, function=F.adaptive_max_pool3d):
    pass


class _MaxUnpool(Configured):
    kernel_size: Any
    stride: Any = None
    padding: Any = 0

    def forward(self, input: Tensor, indices: Tensor, output_size: Any = None) -> Tensor:
        return self._apply_function(input, indices, output_size=output_size)


class MaxUnpool1d(_MaxUnpool, function=F.max_unpool1d):
    pass


class MaxUnpool2d(_MaxUnpool, function=F.max_unpool2d):
    pass


class MaxUnpool3d(_MaxUnpool, function=F.max_unpool3d):
    pass
