"""Convolutions, ordinary and transposed."""

from confluir.formula import Size, maximum
from confluir.frontends.onnx.ops.windows import Ints, padded, per_dimension, shared_out, slides
from confluir.frontends.onnx.registry import converts
from confluir.ir import ops, shapes
from confluir.ir.tensor import Tensor, emit


def check_filters(x: Tensor, weight: Tensor, group: int, kernel_shape: Ints) -> None:
    if weight.rank != x.rank or group < 1:
        raise ValueError(f"the filters {weight} in {group} groups do not suit {x}")
    shapes.require(-(weight.shape[0] % group), f"{weight.shape[0]} filters to divide into {group} groups")
    for declared, size in zip(kernel_shape or weight.shape[2:], weight.shape[2:], strict=True):
        shapes.same_size(declared, size)


def _checked(bias: Tensor | None, channels: Size) -> Tensor | None:
    return None if bias is None else bias.reshape([channels])


@converts("Conv")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str,
    group: int,
    dilations: Ints = None,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    check_filters(x, weight, group, kernel_shape)
    moves = slides(x.shape[2:], weight.shape[2:], strides, dilations, pads, auto_pad)
    padding, nothing = [move.before for move in moves], [0] * len(moves)
    if not all(move.is_symmetric for move in moves):
        x, padding = padded(x, moves), [*nothing]
    steps, gaps = [move.stride for move in moves], [move.dilation for move in moves]
    return emit("convolution", x, weight, _checked(bias, weight.shape[0]), steps, padding, gaps, False, nothing, group)


@converts("ConvTranspose")
def transposed_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str,
    group: int,
    dilations: Ints = None,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    check_filters(x, weight, group, kernel_shape)
    rank, bias = x.rank - 2, _checked(bias, weight.shape[1] * group)
    moves = slides(x.shape[2:], weight.shape[2:], strides, dilations, pads, auto_pad)
    extras = per_dimension("output_padding", output_padding, rank, 0)
    before, after = [], []
    for dim, (move, extra) in enumerate(zip(moves, extras, strict=True)):
        whole = (move.length - 1) * move.stride + move.span + extra
        low, high = move.before, move.after
        if output_shape or auto_pad.startswith("SAME"):
            excess = whole - (output_shape[dim - rank] if output_shape else move.length * move.stride)
            low = shared_out(maximum(excess, 0), auto_pad)[0]
            high = excess - low
        shapes.require(whole - low - high - 1, f"the padding to leave something of {whole} elements")
        before.append(low)
        after.append(high - extra)

    steps, gaps = [move.stride for move in moves], [move.dilation for move in moves]
    grown = [low - high for low, high in zip(before, after, strict=True)]
    if all(isinstance(n, int) and 0 <= n < step for n, step in zip(grown, steps, strict=True)) and all(
        isinstance(low, int) for low in before
    ):
        return emit("convolution", x, weight, bias, steps, before, gaps, True, grown, group)
    wide = emit("convolution", ops.widen(x), ops.widen(weight), None, steps, [0] * rank, gaps, True, [0] * rank, group)
    cropped = ops.pad(wide, [-low for low in before], [-high for high in after])
    return (cropped if bias is None else cropped + bias.reshape([*bias.shape, *[1] * rank])).to(x.dtype)
