"""The gradients of a convolution, each of which is another convolution."""

from collections.abc import Sequence

from confluir.formula import Size
from confluir.ir import ops, shapes
from confluir.ir.shapes import Window
from confluir.ir.tensor import Tensor, emit
from confluir.lowering.registry import rule


@rule("aten.convolution_backward")
def convolution_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    _: Sequence[Size] | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    __: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    windows = shapes.windows(x.rank - 2, weight.shape[2:], stride, padding, dilation)
    of_input = of_weight = None
    if wanted[0] and transposed:
        of_input = _convolve(_under_windows(grad, windows, x.shape[2:]), weight, _unpadded(windows), groups)
    elif wanted[0]:
        of_input = _transposed(grad, weight, windows, groups, x.shape[2:])
    if wanted[1]:
        of_weight = _correlate(*((grad, x) if transposed else (x, grad)), windows, groups)
    return [of_input, of_weight, grad.sum([0, *range(2, grad.rank)]) if wanted[2] else None]


def _convolve(x: Tensor, weight: Tensor, windows: Sequence[Window], groups: int, extra: Sequence[Size] = ()) -> Tensor:
    """Given `extra`, the padding of the output, it is the transposed convolution."""
    _, stride, padding, dilation = map(list, zip(*windows, strict=True))
    return emit(
        "convolution", x, weight, None, stride, padding, dilation, bool(extra), extra or [0] * len(stride), groups
    )


def _unpadded(windows: Sequence[Window]) -> list[Window]:
    return [window._replace(padding=0) for window in windows]


def _reach(window: Window, count: Size) -> Size:
    return (count - 1) * window.stride + window.span


def _under_windows(x: Tensor, windows: Sequence[Window], counts: Sequence[Size]) -> Tensor:
    """`x`, padded or cropped to just what `counts` windows cover."""
    after = [_reach(w, count) - w.padding - n for w, count, n in zip(windows, counts, x.shape[2:], strict=True)]
    return ops.pad(x, [window.padding for window in windows], after)


def _transposed(grad: Tensor, weight: Tensor, windows: Sequence[Window], groups: int, sizes: Sequence[Size]) -> Tensor:
    extra = [n + 2 * w.padding - _reach(w, count) for n, w, count in zip(sizes, windows, grad.shape[2:], strict=True)]
    return _convolve(grad, weight, windows, groups, extra)


def _correlate(x: Tensor, grad: Tensor, windows: Sequence[Window], groups: int) -> Tensor:
    """The gradient of the weight. The batch takes the place of the channels, and `grad` that of the weight."""
    x = _under_windows(x, windows, grad.shape[2:])
    batch, channels, *spatial = x.shape
    swapped = x.reshape([batch, groups, channels // groups, *spatial]).transpose(0, 2)
    swapped = swapped.reshape([channels // groups, groups * batch, *spatial])
    exchanged = [Window(count, w.dilation, 0, w.stride) for w, count in zip(windows, grad.shape[2:], strict=True)]
    return _convolve(swapped, grad.transpose(0, 1), exchanged, groups).transpose(0, 1)
