"""GroupQueryAttention. Its cache may be a buffer with room to spare, in which each sequence has its own end."""

import math
from typing import Any

from confluir import dtypes
from confluir.formula import Size, maximum
from confluir.frontends.onnx import known
from confluir.frontends.onnx.ops.attention import attention, joined_heads, rotary_embedding, split_heads
from confluir.frontends.onnx.ops.operands import first_inputs, with_row_length
from confluir.frontends.onnx.ops.views import pieces
from confluir.frontends.onnx.registry import converts
from confluir.ir import ops, shapes
from confluir.ir.tensor import Tensor, as_tensor, emit

_PLAIN_CACHE = {"k_quant_type": "NONE", "v_quant_type": "NONE", "kv_cache_bit_width": 0, "sliding_window_cache": 0}


@converts("com.microsoft.GroupQueryAttention", only={**_PLAIN_CACHE, "qk_output": 0})
def grouped_attention(
    *inputs: Any,
    kv_num_heads: int,
    num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    qk_norm_epsilon: float = 0,  # it only counts with inputs that are refused
    rotary_interleaved: int = 0,
    scale: float = 0,
    smooth_softmax: int = 0,
    softcap: float = 0,
) -> Any:
    given = first_inputs(inputs, 12)
    query, key, value, past_key, past_value, lasts, total, cosines, sines, position_ids, bias, sinks = given
    counts = [num_heads, kv_num_heads, kv_num_heads]
    if key is None:
        q, k, v = pieces(split_heads(query, sum(counts)), 1, [*counts])
    else:
        q, k, v = map(split_heads, (query, key, value), counts)
    batch, fresh = q.shape[0], shapes.same_size(q.shape[2], k.shape[2])
    held = 0 if past_key is None else past_key.shape[2]
    room = maximum(known.sizes(total)[0], held)
    is_first_prompt = total.reshape([]) == fresh
    ends = lasts.reshape([batch, 1, 1, 1]).to(dtypes.int64) + 1
    starts = (ends - fresh).where(~is_first_prompt, 0)
    is_out_of_range = (ends < 1) | (ends > room) | (starts < 0) | (starts > held)
    ops.require_all(~is_out_of_range, "a sequence's length is out of range")
    queries, keys = starts + ops.positions(q, 2), ops.arange(room)
    if do_rotary:
        positions = queries.reshape([batch, fresh])
        if position_ids is not None:  # for a first prompt, only the very first counts
            first = position_ids.narrow(0, 0, 1).narrow(1, 0, 1)
            positions = (positions + first).where(is_first_prompt, with_row_length(position_ids, fresh))
        settings: Any = {"interleaved": rotary_interleaved, "rotary_embedding_dim": 2 * cosines.shape[1]}
        q, k = (rotary_embedding(x, cosines, sines, positions, **settings) for x in (q, k))
    k, v = present = _appended(past_key, k, starts, room), _appended(past_value, v, starts, room)

    mask = (keys < ends) & (keys <= queries) if causal else keys < ends
    if local_window_size >= 0:
        mask = mask & (keys > queries - local_window_size)
    if bias is not None:
        shapes.same_size(bias.shape[-1], known.sizes(total)[0])
        mask = ops.pad(bias, [0], [room - bias.shape[-1]]).where(mask, -math.inf)
    if sinks is not None or smooth_softmax == 1:
        k, v, mask = _with_sink(k, v, mask, ops.full([num_heads], 0, q.dtype) if sinks is None else sinks)
    result, *_ = attention(q, k, v, mask, is_causal=0, outputs=1, scale=scale or None, softcap=softcap)
    return joined_heads(result), *present


def _appended(past: Tensor | None, new: Tensor, starts: Tensor, room: Size) -> Tensor:
    """The cache with `new` written at each sequence's start, and zeros after that."""
    batch, heads, fresh, width = new.shape
    places = ops.arange(room).unsqueeze(1) - starts
    moved = emit("gather", new, 2, ops.clamp(places, 0, fresh - 1).expand([batch, heads, room, width]))
    kept = 0 if past is None else ops.pad(past, [0, 0], [room - past.shape[2], 0]).where(places < 0, 0)
    return moved.where((places >= 0) & (places < fresh), kept)


def _with_sink(k: Tensor, v: Tensor, mask: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One more key, whose score is the head's sink and whose value is 0."""
    bias = as_tensor(0, sinks.dtype).where(mask, -math.inf) if mask.dtype is dtypes.bool_ else mask
    is_real = ops.arange(k.shape[2] + 1) < k.shape[2]
    bias = ops.pad(bias, [0], [1]).where(is_real, sinks.reshape([sinks.numel, 1, 1]))
    return ops.pad(k, [0, 0], [1, 0]), ops.pad(v, [0, 0], [1, 0]), bias
