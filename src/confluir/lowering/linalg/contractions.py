"""Matrix products and convolutions of any rank."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from confluir.formula import Size, product
from confluir.ir import ops, shapes
from confluir.ir.tensor import Tensor, TensorType, emit
from confluir.lowering.linalg.loops import Elements, Index, reduce
from confluir.lowering.linalg.pooling import window_taps
from confluir.lowering.linalg.scalar import Scalar
from confluir.lowering.registry import linalg_rule

Item = TypeVar("Item")


@linalg_rule("matmul")
def matmul(out: TensorType, a: Tensor, b: Tensor) -> Tensor:
    # Upstream copies a 2-D operand for every batch, which hides that it could be packed once.
    batch = len(out.shape) - (a.rank > 1) - (b.rank > 1)

    def element(at: Elements, i: Index, k: Index) -> Scalar:
        left = at.broadcast(a, (*i[: batch + (a.rank > 1)], *k), out.dtype.wide)
        return left * at.broadcast(b, (*i[:batch], *k, *(i[-1:] if b.rank > 1 else ())), out.dtype.wide)

    return reduce(out, "sum", a.shape[-1:], element)


def _sum_windows(out: TensorType, x: Tensor, weight: Tensor, windows: Sequence[shapes.Window], groups: int) -> Tensor:
    inputs, outputs = weight.shape[1], out.shape[1] // groups

    def element(at: Elements, i: Index, r: Index) -> Scalar:
        batch, group, channel = i[:3]
        pixel = at.read(x, [batch, group * inputs + r[0], *window_taps(windows, i, r[1:])])
        return pixel.to(out.dtype) * at.read(weight, [group * outputs + channel, *r]).to(out.dtype)

    if groups == 1:
        return reduce(out, "sum", weight.shape[1:], lambda at, i, r: element(at, (i[0], 0, *i[1:]), r))
    grouped = TensorType((out.shape[0], groups, outputs, *out.shape[2:]), out.dtype)
    return reduce(grouped, "sum", weight.shape[1:], element).reshape(out.shape)


@linalg_rule("convolution")
def convolution(
    out: TensorType,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    _: Sequence[int],
    groups: int,
    *,
    sum_windows: Callable[..., Tensor] = _sum_windows,
) -> Tensor:
    windows = shapes.windows(x.rank - 2, weight.shape[2:], stride, padding, dilation)
    if transposed and _splits_into_phases(windows):
        return _with_bias(_by_phases(ops.widen(x), ops.widen(weight), windows, groups, out.shape), bias).to(out.dtype)
    if transposed:
        x, weight = _spread(x, windows, out.shape[2:]), _mirrored(weight, groups)
        windows = [window._replace(stride=1) for window in windows]
    else:
        before, after = ([window.padding for window in windows] for _ in range(2))
        for axis, window in enumerate(windows):
            first, last = _taps_in_padding(window, x.shape[2 + axis], out.shape[2 + axis])
            if first or last:
                weight, bias = _without_taps(weight, bias, 2 + axis, first, last)
                before[axis] -= first * window.dilation
                after[axis] -= last * window.dilation
        x = ops.pad(x, before, after)
        windows = [window._replace(size=size) for window, size in zip(windows, weight.shape[2:], strict=True)]
    total = sum_windows(TensorType(out.shape, out.dtype.wide), x, weight, windows, groups)
    return _with_bias(total, bias).to(out.dtype)


def _taps_in_padding(window: shapes.Window, length: Size, positions: Size) -> tuple[int, int]:
    """How many of a dilated window's first taps, and of its last, never reach the input."""
    if window.dilation == 1 or not all(isinstance(size, int) for size in (*window, length, positions)):
        return 0, 0
    size, stride, padding, dilation = map(int, window)
    starts = [tap * dilation - padding for tap in range(size)]
    first = sum(start + (int(positions) - 1) * stride < 0 for start in starts)
    last = sum(start >= int(length) for start in starts)
    return (first, last) if first + last < size else (0, 0)


def _without_taps(weight: Tensor, bias: Tensor | None, dim: int, first: int, last: int) -> tuple[Tensor, Tensor | None]:
    size = weight.shape[dim]
    if weight.dtype.is_float:  # a weight that is not finite makes NaN of the padding's zeros
        ends = ops.cat([weight.narrow(dim, 0, first), weight.narrow(dim, size - last, last)], dim)
        zeros = (ends * 0).sum(list(range(1, weight.rank)))
        bias = zeros if bias is None else bias + zeros
    return weight.narrow(dim, first, size - first - last), bias


def _with_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias.reshape([x.shape[1]] + [1] * (x.rank - 2))


def _splits_into_phases(windows: Sequence[shapes.Window]) -> bool:
    return any(w.stride != 1 for w in windows) and all(w.dilation == 1 and w.size % w.stride == 0 for w in windows)


def _by_phases(x: Tensor, weight: Tensor, windows: Sequence[shapes.Window], groups: int, shape: Index) -> Tensor:
    """A strided transposed convolution that multiplies no zeros: each offset within a stride has its own channels.

    They lie side by side, so that weaving the offsets together moves whole vectors.
    """
    rank, strides = len(windows), [window.stride for window in windows]
    taps = [window.size // window.stride for window in windows]
    split = weight.reshape([*weight.shape[:2], *_interleaved(taps, strides)])
    phased = split.permute([0, *range(3, split.rank, 2), 1, *range(2, split.rank, 2)])
    phased = phased.reshape([weight.shape[0], weight.shape[1] * product(strides), *taps])
    phases = emit("convolution", x, phased, None, [1] * rank, [0] * rank, [1] * rank, True, [0] * rank, groups)

    lengths = [length * stride for length, stride in zip(phases.shape[2:], strides, strict=True)]
    phases = phases.reshape([shape[0], groups, *strides, weight.shape[1], *phases.shape[2:]])
    woven = phases.permute([0, 1, 2 + rank, *_interleaved(range(3 + rank, phases.rank), range(2, 2 + rank))])
    after = [size + window.padding - n for size, window, n in zip(shape[2:], windows, lengths, strict=True)]
    return ops.pad(woven.reshape([*shape[:2], *lengths]), [-window.padding for window in windows], after)


def _interleaved(first: Sequence[Item], second: Sequence[Item]) -> list[Item]:
    return [item for pair in zip(first, second, strict=True) for item in pair]


def _spread(x: Tensor, windows: Sequence[shapes.Window], sizes: Index) -> Tensor:
    """The input of the ordinary convolution that equals a transposed one: zeros between and around the elements."""
    for dim, window in enumerate(windows, 2):
        if window.stride != 1:
            zeros = ops.full(shapes.replaced(x.shape, dim, (x.shape[dim] - 1) * window.stride + 1), 0, x.dtype)
            x = emit("slice_scatter", zeros, x, dim, None, None, window.stride)
    before = [window.span - 1 - window.padding for window in windows]
    after = [size + window.padding - n for size, window, n in zip(sizes, windows, x.shape[2:], strict=True)]
    return ops.pad(x, before, after)


def _mirrored(weight: Tensor, groups: int) -> Tensor:
    inputs, outputs, taps = weight.shape[0] // groups, weight.shape[1], weight.shape[2:]
    swapped = weight.reshape([groups, inputs, outputs, *taps]).transpose(1, 2)
    return emit("flip", swapped.reshape([groups * outputs, inputs, *taps]), list(range(2, weight.rank)))
