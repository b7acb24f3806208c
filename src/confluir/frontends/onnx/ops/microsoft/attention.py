"""ONNX Runtime's kinds of attention, in terms of ONNX's."""

import math
from collections.abc import Sequence
from typing import Any

from confluir import dtypes
from confluir.errors import UnsupportedError
from confluir.formula import Size, is_equal, maximum
from confluir.frontends.onnx.ops.attention import attention, joined_heads, rotary_embedding, split_heads
from confluir.frontends.onnx.ops.microsoft.quantized import matmul_to_float
from confluir.frontends.onnx.ops.operands import first_inputs, plus, with_row_length
from confluir.frontends.onnx.ops.views import pieces
from confluir.frontends.onnx.registry import converts
from confluir.ir import ops, scans, shapes
from confluir.ir.tensor import Tensor, as_tensor

_PLAIN_SELF_ATTENTION = {"do_rotary": 0, "past_present_share_buffer": 0}


def _visible_keys(mask: Tensor, batch: Size, keys: Tensor) -> Tensor:
    """From flags for the keys, or from a list that starts with each sequence's end."""
    if mask.rank in (2, 3):
        shapes.same_size(mask.shape[-1], keys.numel)
        return (mask > 0).reshape([mask.shape[0], 1, mask.shape[1] if mask.rank == 3 else 1, keys.numel])
    if mask.rank != 1:
        raise UnsupportedError("a mask of four dimensions is not supported")
    # A list of twice the batch goes on with the starts. The longest goes on with offsets that only GPUs use.
    lengths = batch, 2 * batch, 3 * batch + 2
    fits = maximum(*(is_equal(mask.numel, length) for length in lengths))
    shapes.require(fits, f"a mask of {mask.numel} to have one of the lengths {list(lengths)}")
    bounds = ops.pad(mask, [0], [2 * batch - mask.numel]).reshape([2, batch, 1, 1, 1])
    if mask.numel in (batch, 3 * batch + 2):
        return keys < scans.row(bounds, 0)
    has_starts = as_tensor(mask.numel - 2 * batch, dtypes.int64) == 0
    return (keys < scans.row(bounds, 0)) & (keys >= scans.row(bounds, 1).where(has_starts, 0))


def _attend(
    operands: Sequence[Tensor], mask: Any, bias: Any, past: Sequence[Any], filler: float, causal: int, scale: float
) -> Any:
    query, key, value = operands
    earlier, zero = 0 if past[0] is None else past[0].shape[2], as_tensor(0, query.dtype)
    keys = ops.arange(earlier + key.shape[2])
    may_hide_all = bias is not None or (mask is not None and filler == -math.inf)
    if bias is not None:
        shapes.same_size(bias.shape[-1], keys.numel)
    if mask is not None:
        bias = plus(zero.where(_visible_keys(mask, query.shape[0], keys), filler), bias)
    if causal and key.shape[2] != query.shape[2]:  # the last query sees all keys, even if they outnumber the queries
        queries = ops.positions(query, 2)
        is_visible = (keys <= queries + earlier) | (queries == query.shape[2] - 1)
        bias, causal = plus(zero, bias).where(is_visible, -math.inf), 0
    result, *present = attention(query, key, value, bias, *past, is_causal=causal, outputs=3, scale=scale or None)
    if may_hide_all:  # their softmax of nothing is NaN, where that of ONNX's Attention is 0
        result = result.where(ops.peak(bias, -1, keepdim=True) != -math.inf, math.nan)
    return joined_heads(result), *present


def _self_attention(
    projected: Tensor, widths: Sequence[Size], num_heads: int, mask: Any, bias: Any, past: Any, *settings: Any
) -> Any:
    """`projected` has the queries, keys and values side by side, and `past` the last two stacked."""
    if mask is not None and mask.rank == 2 and mask.shape[1] == 1:
        mask = None  # one flag for all keys shifts every score alike
    parts = pieces(projected, 2, list(widths or [projected.shape[2] // 3] * 3))
    cache = [None if past is None else scans.row(past, n) for n in (0, 1)]
    result, key, value = _attend([split_heads(part, num_heads) for part in parts], mask, bias, cache, *settings)
    return (result, ops.cat([key.unsqueeze(0), value.unsqueeze(0)], 0)) if key.shape == value.shape else result


@converts("com.microsoft.Attention", only=_PLAIN_SELF_ATTENTION)
def projected_attention(
    *inputs: Any,
    num_heads: int,
    mask_filter_value: float = -10000,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,  # it only counts with do_rotary
    scale: float = 0,
    unidirectional: int = 0,
) -> Any:
    x, weight, bias, mask, past, extra = first_inputs(inputs, 6)
    settings = mask_filter_value, unidirectional, scale
    return _self_attention(plus(x @ weight, bias), qkv_hidden_sizes, num_heads, mask, extra, past, *settings)


@converts("com.microsoft.QAttention", only=_PLAIN_SELF_ATTENTION)
def quantized_attention(
    *inputs: Any, num_heads: int, mask_filter_value: float = -10000, scale: float = 0, unidirectional: int = 0
) -> Any:
    x, weight, bias, x_scale, weight_scale, mask, x_zero, weight_zero, past = first_inputs(inputs, 9)
    projected = matmul_to_float(x, weight, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _self_attention(projected, (), num_heads, mask, None, past, mask_filter_value, unidirectional, scale)


@converts("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    *inputs: Any,
    num_heads: int,
    outputs: int,
    mask_filter_value: float = -10000,
    scale: float = 0,
    unidirectional: int = 0,
) -> Any:
    *operands, bias, mask, extra, past_key, past_value = first_inputs(inputs, 8)
    if any(x is None for x in operands) or outputs > 3:
        raise UnsupportedError("packed inputs, and the scores as an output, are not supported")
    widths = [x.shape[2] if x.rank == 3 else x.shape[1] * x.shape[3] for x in operands]
    biases = [None] * 3 if bias is None else pieces(bias, 0, widths)
    # Keys and values that come as heads have their bias already.
    heads = [split_heads(plus(x, b), num_heads) if x.rank == 3 else x for x, b in zip(operands, biases, strict=True)]
    return _attend(heads, mask, extra, [past_key, past_value], mask_filter_value, unidirectional, scale)


@converts("com.microsoft.RotaryEmbedding", only={"is_packed_batching": 0, "scale": 1})
def rotation(
    x: Tensor,
    positions: Tensor,
    cosines: Tensor,
    sines: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    if positions.rank < 2:  # the first one alone
        positions = (positions.reshape([]) + ops.arange(x.shape[-2])).unsqueeze(0)
    heads = num_heads or x.shape[-1] // (2 * cosines.shape[1])
    if rotary_embedding_dim:
        cosines, sines = (with_row_length(table, rotary_embedding_dim // 2) for table in (cosines, sines))
    settings: Any = {"interleaved": interleaved, "num_heads": heads, "rotary_embedding_dim": rotary_embedding_dim}
    return rotary_embedding(x, cosines, sines, positions, **settings)
