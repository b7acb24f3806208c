"""ONNX Runtime's kinds of attention, in terms of ONNX's."""

from collections.abc import Sequence
from typing import Any

from confluir import dtypes
from confluir.errors import UnsupportedError
from confluir.formula import maximum
from confluir.frontends.onnx import known
from confluir.frontends.onnx.ops.attention import attention, joined_heads, rotary_embedding, split_heads
from confluir.frontends.onnx.ops.operands import first_inputs, plus
from confluir.frontends.onnx.ops.views import pieces
from confluir.frontends.onnx.registry import converts
from confluir.ir import control, ops, scans
from confluir.ir.tensor import Tensor, as_tensor, emit


def _visible(mask: Tensor, query: Tensor, keys: Tensor) -> Tensor:
    """From flags for the keys, or from each sequence's end and perhaps start."""
    batch = query.shape[0]
    if mask.rank in (2, 3):
        return (mask > 0).reshape([mask.shape[0], 1, mask.shape[1] if mask.rank == 3 else 1, mask.shape[-1]])
    if mask.rank == 1 and mask.numel == 2 * batch:
        end, start = (scans.row(mask.reshape([2, batch, 1, 1, 1]), n) for n in (0, 1))
        return (keys >= start) & (keys < end)
    if mask.rank != 1:
        raise UnsupportedError("a mask of four dimensions is not supported")
    return keys < mask.reshape([batch, 1, 1, 1])


def _attend(
    operands: Sequence[Tensor], mask: Any, bias: Any, past: Sequence[Any], filler: float, causal: int, scale: float
) -> Any:
    query, key, value = operands
    if mask is not None:
        keys = ops.arange(key.shape[2] + (0 if past[0] is None else past[0].shape[2]))
        bias = plus(as_tensor(0, query.dtype).where(_visible(mask, query, keys), filler), bias)
    result, *present = attention(query, key, value, bias, *past, is_causal=causal, outputs=3, scale=scale or None)
    return joined_heads(result), *present


@converts("com.microsoft.Attention")
def projected_attention(
    *inputs: Any,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0,
    unidirectional: int = 0,
) -> Any:
    x, weight, bias, mask, past, extra = first_inputs(inputs, 6)
    if do_rotary or past_present_share_buffer:
        raise UnsupportedError("rotation and a shared cache are not supported")
    parts = pieces(plus(x @ weight, bias), 2, list(qkv_hidden_sizes or [weight.shape[1] // 3] * 3))
    cache = [None if past is None else scans.row(past, n) for n in (0, 1)]
    heads = [split_heads(part, num_heads) for part in parts]
    result, key, value = _attend(heads, mask, extra, cache, mask_filter_value, unidirectional, scale)
    return (result, ops.cat([key.unsqueeze(0), value.unsqueeze(0)], 0)) if key.shape == value.shape else result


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


@converts("com.microsoft.RotaryEmbedding")
def rotation(
    x: Tensor,
    positions: Tensor,
    cosines: Tensor,
    sines: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
) -> Tensor:
    if scale != 1 or is_packed_batching:
        raise UnsupportedError("a scale and packed batches are not supported")
    if positions.rank < 2:  # the first one alone
        positions = (positions.reshape([]) + ops.arange(x.shape[-2])).unsqueeze(0)
    heads = num_heads or x.shape[-1] // (2 * cosines.shape[1])
    settings: Any = {"interleaved": interleaved, "num_heads": heads, "rotary_embedding_dim": rotary_embedding_dim}
    return rotary_embedding(x, cosines, sines, positions, **settings)


@converts("com.microsoft.GroupQueryAttention")
def grouped_attention(
    *inputs: Any,
    kv_num_heads: int,
    num_heads: int,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0,
    smooth_softmax: int = 0,
    softcap: float = 0,
) -> Any:
    query, key, value, past_key, past_value, lasts, total, cosines, sines, positions, bias = first_inputs(inputs, 11)
    if smooth_softmax == 1:
        raise UnsupportedError("a smooth softmax is not supported")
    counts = [num_heads, kv_num_heads, kv_num_heads]
    if key is None:
        q, k, v = pieces(split_heads(query, sum(counts)), 1, [*counts])
    else:
        q, k, v = map(split_heads, (query, key, value), counts)
    batch, _, fresh, _ = q.shape
    # The cache may be a buffer with room to spare, and each sequence has its own end in it.
    room = maximum(known.sizes(total)[0], 0 if past_key is None else past_key.shape[2])
    ends = lasts.reshape([batch, 1, 1, 1]).to(dtypes.int64) + 1
    control.check(((ends < 1) | (ends > room)).sum() == 0, "a sequence's length is out of range")
    starts = (ends - fresh).where(total.reshape([]) != fresh, 0)
    queries, keys = starts + ops.positions(q, 2), ops.arange(room)
    if do_rotary:
        positions = queries.reshape([batch, fresh]) if positions is None else positions
        settings: Any = {"interleaved": rotary_interleaved, "rotary_embedding_dim": 2 * cosines.shape[1]}
        q, k = (rotary_embedding(x, cosines, sines, positions, **settings) for x in (q, k))

    def appended(past: Tensor | None, new: Tensor) -> Tensor:
        places = keys.unsqueeze(1) - starts
        moved = emit("gather", new, 2, ops.clamp(places, 0, fresh - 1).expand([*new.shape[:2], room, new.shape[3]]))
        kept = 0 if past is None else ops.pad(past, [0, 0], [room - past.shape[2], 0]).where(places < 0, 0)
        return moved.where((places >= 0) & (places < fresh), kept)

    mask = (keys <= queries) & (keys > queries - local_window_size) if local_window_size > 0 else keys <= queries
    mask = mask if bias is None else ops.pad(bias, [0], [room - bias.shape[-1]]).where(mask, -float("inf"))
    operands = q, appended(past_key, k), appended(past_value, v), mask
    result, *present = attention(*operands, is_causal=0, outputs=3, scale=scale or None, softcap=softcap)
    return joined_heads(result), *present
