"""Padding, upsampling and shuffling."""

from collections.abc import Callable
from functools import partial
from typing import Any

from confluir.pi.core.tensor import Tensor
from confluir.pi.nn import functional as F
from confluir.pi.nn.functional.sizes import each
from confluir.pi.nn.layer import Unary


def _padding(mode: str, rank: int) -> Callable[..., Tensor]:
    return lambda x, padding, value=None: F.pad(x, each(padding, 2 * rank, "padding"), mode, value)


class _Pad(Unary):
    padding: Any


class ConstantPad1d(_Pad, function=_padding("constant", 1)):
    value: float


class ConstantPad2d(_Pad, function=_padding("constant", 2)):
    value: float


class ConstantPad3d(_Pad, function=_padding("constant", 3)):
    value: float


class ZeroPad1d(_Pad, function=_padding("constant", 1)):
    pass


class ZeroPad2d(_Pad, function=_padding("constant", 2)):
    pass


class ZeroPad3d(_Pad, function=_padding("constant", 3)):
    pass


class ReflectionPad1d(_Pad, function=_padding("reflect", 1)):
    pass


class ReflectionPad2d(_Pad, function=_padding("reflect", 2)):
    pass


class ReflectionPad3d(_Pad, function=_padding("reflect", 3)):
    pass


class ReplicationPad1d(_Pad, function=_padding("replicate", 1)):
    pass


class ReplicationPad2d(_Pad, function=_padding("replicate", 2)):
    pass


class ReplicationPad3d(_Pad, function=_padding("replicate", 3)):
    pass


class CircularPad1d(_Pad, function=_padding("circular", 1)):
    pass


class CircularPad2d(_Pad, function=_padding("circular", 2)):
    pass


class CircularPad3d(_Pad, function=_padding("circular", 3)):
    pass


class _Resize(Unary):
    size: Any = None
    scale_factor: Any = None


class Upsample(_Resize, function=F.interpolate):
    mode: str = "nearest"
    align_corners: bool | None = None
    recompute_scale_factor: bool | None = None


class UpsamplingNearest2d(_Resize, function=F.interpolate):
    pass


class UpsamplingBilinear2d(_Resize, function=partial(F.interpolate, mode="bilinear", align_corners=True)):
    pass


class PixelShuffle(Unary, function=F.pixel_shuffle):
    upscale_factor: int


class PixelUnshuffle(Unary, function=F.pixel_unshuffle):
    downscale_factor: int


class ChannelShuffle(Unary, function=F.channel_shuffle):
    groups: int
