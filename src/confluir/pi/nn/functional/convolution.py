"""Linear maps, embeddings and convolutions."""

from collections.abc import Sequence
from typing import Any

from confluir import dtypes
from confluir.pi.core.arguments import require_rank, require_tensor
from confluir.pi.core.errors import require, require_one_of
from confluir.pi.core.execution import apply, assign
from confluir.pi.core.ops import aten
from confluir.pi.core.sizes import Size, demand_equal
from confluir.pi.core.symbolic import demand, unwrap
from confluir.pi.core.tensor import Tensor
from confluir.pi.nn.functional.sizes import each, for_each_rank

_BAG_MODES = ("sum", "mean", "max")


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return aten.linear(input, weight, bias)


def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return aten.bilinear(input1, input2, weight, bias)


def _prepared_table(table: Tensor, indices: Tensor, padding_idx: Any, max_norm: Any, norm_type: float) -> int:
    """Limits the norms in place, as PyTorch does, and returns the padding index as the ops take it."""
    require_rank(table, [2], "weight")
    if max_norm is not None:
        assign(table, aten.embedding_renorm(table, indices, max_norm, norm_type))
    rows = table.shape[0]
    require(padding_idx is None or -rows <= padding_idx < rows, f"padding_idx {padding_idx} is not within {rows} rows")
    return -1 if padding_idx is None else padding_idx % rows


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    return aten.embedding(
        weight, require_tensor(input), _prepared_table(weight, input, padding_idx, max_norm, norm_type)
    )


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    require_one_of("mode", mode, _BAG_MODES)
    require_rank(input, [1, 2], "embedding_bag")
    require(
        (offsets is None) == (input.ndim == 2), "embedding_bag takes offsets with an input of rank 1, and only then"
    )
    require(per_sample_weights is None or mode == "sum", "per_sample_weights need the mode 'sum'")
    if offsets is None:
        offsets, include_last_offset = aten.arange(input.shape[0]) * input.shape[1], False
    padding = _prepared_table(weight, input, padding_idx, max_norm, norm_type)
    scales = None if per_sample_weights is None else per_sample_weights.flatten()
    settings = False, _BAG_MODES.index(mode), False, scales, include_last_offset, padding
    return apply("_embedding_bag", weight, input.flatten(), offsets, *settings)[0]


def one_hot(tensor: Tensor, num_classes: Any = -1) -> Tensor:
    require(require_tensor(tensor).dtype is dtypes.int64, f"one_hot: expected classes of int64, got {tensor._summary}")
    return aten.one_hot(tensor, num_classes)


def same_padding(kernel_size: Sequence[int], dilation: Sequence[int]) -> list[int]:
    """As `pad` takes it: the last dimension first, and the odd element at the end."""
    totals = [step * (size - 1) for size, step in zip(kernel_size, dilation, strict=True)]
    return [amount for total in reversed(totals) for amount in (total // 2, total - total // 2)]


def _conv(rank: int) -> Any:
    def convolve(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        require_rank(weight, [rank + 2], "weight")
        stride, dilation = each(stride, rank, "stride"), each(dilation, rank, "dilation")
        if isinstance(padding, str):
            require_one_of("padding", padding, ["valid", "same"])
            require(padding == "valid" or set(stride) == {1}, "padding='same' needs a stride of 1")
            amounts = same_padding(weight.shape[2:], dilation) if padding == "same" else [0, 0]
            padding = amounts[-2::-2]
            if amounts[::2] != amounts[1::2]:
                input, padding = aten.constant_pad_nd(input, amounts), 0
        return getattr(aten, f"conv{rank}d")(
            input, weight, bias, stride, each(padding, rank, "padding"), dilation, groups
        )

    return convolve


def _conv_transpose(rank: int) -> Any:
    def convolve(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
    ) -> Tensor:
        require_rank(weight, [rank + 2], "weight")
        require_rank(input, [rank + 1, rank + 2], f"conv_transpose{rank}d")
        stride, dilation = each(stride, rank, "stride"), each(dilation, rank, "dilation")
        padding, extra = each(padding, rank, "padding"), each(output_padding, rank, "output_padding")
        fits = all(0 <= own < max(limits) for own, *limits in zip(extra, stride, dilation, strict=True))
        require(fits, "output_padding must be smaller than the stride or the dilation")
        batched = input if input.ndim == weight.ndim else input.unsqueeze(0)
        result = aten.convolution(batched, weight, bias, stride, padding, dilation, True, extra, groups)
        for size in result.shape[2:]:
            demand(unwrap(size - 1), f"the padding to leave something, but a size is {size}")
        return result if batched is input else result.squeeze(0)

    return convolve


conv1d, conv2d, conv3d = for_each_rank(_conv)
conv_transpose1d, conv_transpose2d, conv_transpose3d = for_each_rank(_conv_transpose)


def _patches(image: Sequence[Any], *settings: Any) -> tuple[list[int], list[Tensor]]:
    """The padding as `pad` takes it, and the row and column in the padded image of each (tap, tap, place, place)."""
    names = ("kernel_size", "dilation", "padding", "stride")
    axes = list(zip(image, *(each(value, 2, name) for value, name in zip(settings, names, strict=True)), strict=True))
    positions = []
    for length, size, dilation, padding, stride in axes:
        count = (length + 2 * padding - dilation * (size - 1) - 1) // stride + 1
        demand(unwrap(count - 1), f"a size of {length} to hold a patch of {size}")
        positions.append(aten.arange(size).unsqueeze(1) * dilation + aten.arange(count) * stride)
    return [axes[1][3]] * 2 + [axes[0][3]] * 2, [positions[0][:, None, :, None], positions[1][None, :, None, :]]


def unfold(input: Tensor, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1) -> Tensor:
    require_rank(input, [3, 4], "unfold")
    amounts, (rows, columns) = _patches(input.shape[-2:], kernel_size, dilation, padding, stride)
    return aten.constant_pad_nd(input, amounts)[..., rows, columns].flatten(-2).flatten(-4, -2)


def fold(
    input: Tensor, output_size: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Any:
    require_rank(input, [2, 3], "fold")
    height, width = each(output_size, 2, "output_size")
    amounts, (rows, columns) = _patches((height, width), kernel_size, dilation, padding, stride)
    taps, places = Size([rows.shape[0], columns.shape[1]]), Size([rows.shape[2], columns.shape[3]])
    demand_equal(input.shape[-1], places.numel(), "fold: the number of patches")
    patches = input.unflatten(-1, places).unflatten(-3, [-1, *taps])
    canvas = input.new_zeros([*patches.shape[:-4], height + 2 * amounts[2], width + 2 * amounts[0]])
    summed = canvas.index_put([*[None] * (canvas.ndim - 2), rows, columns], patches, accumulate=True)
    return aten.constant_pad_nd(summed, [-amount for amount in amounts])
