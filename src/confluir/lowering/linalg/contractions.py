"""Matrix products and convolutions of any rank."""

from collections.abc import Sequence

from confluir.ir import ops, shapes
from confluir.ir.tensor import Tensor, TensorType, emit
from confluir.lowering.linalg.loops import Elements, Index, reduce
from confluir.lowering.linalg.scalar import Scalar
from confluir.lowering.registry import linalg_rule


@linalg_rule("matmul")
def matmul(out: TensorType, a: Tensor, b: Tensor) -> Tensor:
    # Upstream copies a 2-D operand for every batch, which hides that it could be packed once.
    batch = len(out.shape) - (a.rank > 1) - (b.rank > 1)

    def element(at: Elements, i: Index, k: Index) -> Scalar:
        left = at.broadcast(a, (*i[: batch + (a.rank > 1)], *k), out.dtype.wide)
        return left * at.broadcast(b, (*i[:batch], *k, *(i[-1:] if b.rank > 1 else ())), out.dtype.wide)

    return reduce(out, "sum", a.shape[-1:], element)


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
) -> Tensor:
    windows = shapes.windows(x.rank - 2, weight.shape[2:], stride, padding, dilation)
    if transposed:
        x, weight = _spread(x, windows, out.shape[2:]), _mirrored(weight, groups)
        windows = [window._replace(stride=1) for window in windows]
    else:
        margins = [window.padding for window in windows]
        x = ops.pad(x, margins, margins)
    inputs, outputs, wide = weight.shape[1], out.shape[1] // groups, out.dtype.wide

    def element(at: Elements, i: Index, r: Index) -> Scalar:
        batch, group, channel, *positions = i
        taps = [p * w.stride + tap * w.dilation for p, tap, w in zip(positions, r[1:], windows, strict=True)]
        pixel = at.read(x, [batch, group * inputs + r[0], *taps])
        return pixel.to(wide) * at.read(weight, [group * outputs + channel, *r]).to(wide)

    def ungrouped(at: Elements, i: Index, r: Index) -> Scalar:
        return element(at, (i[0], 0, *i[1:]), r)

    if groups == 1:
        total = reduce(TensorType(out.shape, wide), "sum", weight.shape[1:], ungrouped)
    else:
        grouped = TensorType((out.shape[0], groups, outputs, *out.shape[2:]), wide)
        total = reduce(grouped, "sum", weight.shape[1:], element).reshape(out.shape)
    return (total if bias is None else total + bias.reshape([out.shape[1]] + [1] * len(windows))).to(out.dtype)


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
