"""Convolutions, plain and transposed."""

from typing import Any, ClassVar

from confluir.pi.core.errors import require, require_one_of
from confluir.pi.core.sizes import sym_min
from confluir.pi.core.symbolic import demand, unwrap
from confluir.pi.core.tensor import Tensor
from confluir.pi.nn import functional as F
from confluir.pi.nn.functional.convolution import same_padding
from confluir.pi.nn.functional.sizes import each
from confluir.pi.nn.layer import Unary, new_parameter, shown
from confluir.pi.nn.linear import reset_uniformly
from confluir.pi.nn.module import Module


class _ConvNd(Module):
    _rank: ClassVar[int]
    transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        require(
            groups > 0 and in_channels % groups == out_channels % groups == 0,
            "groups must divide both numbers of channels",
        )
        require_one_of(
            "padding_mode", padding_mode, ["zeros"] + ["reflect", "replicate", "circular"] * (not self.transposed)
        )
        self.in_channels, self.out_channels = in_channels, out_channels
        self.groups, self.padding_mode = groups, padding_mode
        self.kernel_size, self.stride = each(kernel_size, self._rank, "kernel_size"), each(stride, self._rank, "stride")
        self.dilation, self.output_padding = each(dilation, self._rank, "dilation"), (0,) * self._rank
        self.padding: Any = padding if isinstance(padding, str) else each(padding, self._rank, "padding")
        if isinstance(padding, str):
            require(padding in ("valid", "same") and not self.transposed, f"{padding!r} is no padding for this layer")
            require(padding == "valid" or set(self.stride) == {1}, "padding='same' needs a stride of 1")
        first, second = (in_channels, out_channels) if self.transposed else (out_channels, in_channels)
        self.weight = new_parameter([first, second // groups, *self.kernel_size], device, dtype)
        self.register_parameter("bias", new_parameter([out_channels], device, dtype, wanted=bias))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_uniformly(self.weight.shape[1:].numel(), self.weight, self.bias)

    def extra_repr(self) -> str:
        settings = shown(self, "kernel_size", "stride", "padding", "dilation", "groups")
        return f"{self.in_channels}, {self.out_channels}, {settings}, bias={self.bias is not None}"


class _Conv(_ConvNd):
    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros" and padding != "valid":
            is_same = padding == "same"
            amounts = (
                same_padding(self.kernel_size, self.dilation)
                if is_same
                else [n for both in padding[::-1] for n in (both, both)]
            )
            input, padding = F.pad(input, amounts, self.padding_mode), 0
        return getattr(F, f"conv{self._rank}d")(input, weight, bias, self.stride, padding, self.dilation, self.groups)


class _ConvTranspose(_ConvNd):
    transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Any = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        settings = kernel_size, stride, padding, dilation, groups, bias, padding_mode, device, dtype
        super().__init__(in_channels, out_channels, *settings)
        self.output_padding = each(output_padding, self._rank, "output_padding")

    def forward(self, input: Tensor, output_size: Any = None) -> Tensor:
        extra = self.output_padding if output_size is None else self._padding_to_reach(input, output_size)
        convolve = getattr(F, f"conv_transpose{self._rank}d")
        return convolve(input, self.weight, self.bias, self.stride, self.padding, extra, self.groups, self.dilation)

    def _padding_to_reach(self, input: Tensor, output_size: Any) -> list[int]:
        require(
            len(output_size) in (self._rank, input.ndim), f"output_size: expected {self._rank} sizes, got {output_size}"
        )
        extra = []
        for dim in range(-self._rank, 0):
            span, stride = self.dilation[dim] * (self.kernel_size[dim] - 1) + 1, self.stride[dim]
            least = (input.shape[dim] - 1) * stride - 2 * self.padding[dim] + span
            spare = output_size[dim] - least
            demand(unwrap(sym_min(spare, stride - 1 - spare)), f"an output size from {least} to {least + stride - 1}")
            extra.append(next(amount for amount in range(stride) if spare == amount))
        return extra


class Conv1d(_Conv):
    _rank = 1


class Conv2d(_Conv):
    _rank = 2


class Conv3d(_Conv):
    _rank = 3


class ConvTranspose1d(_ConvTranspose):
    _rank = 1


class ConvTranspose2d(_ConvTranspose):
    _rank = 2


class ConvTranspose3d(_ConvTranspose):
    _rank = 3


class Unfold(Unary, function=F.unfold):
    kernel_size: Any
    dilation: Any = 1
    padding: Any = 0
    stride: Any = 1


class Fold(Unary, function=F.fold):
    output_size: Any
    kernel_size: Any
    dilation: Any = 1
    padding: Any = 0
    stride: Any = 1
