"""Attention."""

import math
from typing import Any

from confluir import dtypes
from confluir.ir.tensor import TensorType
from confluir.pi.core.arguments import require_rank, require_shape, require_tensor
from confluir.pi.core.errors import require
from confluir.pi.core.execution import apply
from confluir.pi.core.ops import aten
from confluir.pi.core.sizes import demand_equal
from confluir.pi.core.symbolic import unwrap
from confluir.pi.core.tensor import Tensor
from confluir.pi.nn.functional.activation import dropout


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Tensor:
    require(min(require_tensor(x).ndim for x in (query, key, value)) >= 2, "attention needs ranks of at least 2")
    require(attn_mask is None or not is_causal, "attention takes attn_mask or is_causal, but not both")
    mask_dtypes = dtypes.bool_, dtypes.float32, query.dtype
    require(attn_mask is None or attn_mask.dtype in mask_dtypes, "attn_mask must be boolean or of the query's dtype")
    if not dropout_p:
        op = aten.scaled_dot_product_attention
        return op(query, key, value, attn_mask, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa)
    result = TensorType((*query._type.shape[:-1], unwrap(value.shape[-1])), query.dtype)
    operands = query, key, value, attn_mask, float(dropout_p), bool(is_causal), scale, enable_gqa
    return apply("scaled_dot_product_attention", *operands, types=[result])


def _additive(mask: Tensor, like: Tensor, name: str, *shape: Any) -> Tensor:
    """In a boolean mask True means "do not attend"."""
    require_shape(mask, shape, name)
    require(not mask.dtype.is_integer, f"{name} must be boolean or floating-point, got {mask.dtype}")
    return mask.to(like.dtype) if mask.dtype.is_float else like.new_zeros([]).where(~mask, -math.inf)


def _joint_mask(q: Tensor, sources: Any, attn_mask: Tensor | None, key_padding_mask: Tensor | None) -> Tensor | None:
    batch, heads, targets, _ = q.shape
    masks = []
    if attn_mask is not None and require_tensor(attn_mask, "attn_mask").ndim == 3:
        masks.append(_additive(attn_mask, q, "attn_mask", batch * heads, targets, sources).unflatten(0, [batch, heads]))
    elif attn_mask is not None:
        masks.append(_additive(attn_mask, q, "attn_mask", targets, sources))
    if key_padding_mask is not None:
        masks.append(_additive(key_padding_mask, q, "key_padding_mask", batch, sources)[:, None, None])
    return masks[0] + masks[1] if len(masks) == 2 else next(iter(masks), None)


def multi_head_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Any,
    in_proj_bias: Tensor | None,
    bias_k: Any,
    bias_v: Any,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Any = None,
    k_proj_weight: Any = None,
    v_proj_weight: Any = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
    *,
    batch_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    require_rank(query, [2, 3], "query")
    require(key.ndim == value.ndim == query.ndim, "query, key and value must have one rank")
    require(attn_mask is not None or not is_causal, "is_causal only describes attn_mask, which must be given too")
    demand_equal(query.shape[-1], embed_dim_to_check, "the embedding size of the query")
    is_batched = query.ndim == 3
    if not is_batched and key_padding_mask is not None:
        key_padding_mask = key_padding_mask.unsqueeze(0)

    weights = (q_proj_weight, k_proj_weight, v_proj_weight) if use_separate_proj_weight else in_proj_weight.chunk(3)
    biases = [None] * 3 if in_proj_bias is None else in_proj_bias.chunk(3)
    projected = [aten.linear(*operands) for operands in zip((query, key, value), weights, biases, strict=True)]
    q, k, v = (x.unsqueeze(0) if not is_batched else x if batch_first else x.transpose(0, 1) for x in projected)
    for x in (k, v):
        demand_equal(x.shape[0], q.shape[0], "the batch size of key and value")
    if bias_k is not None:
        k, v = (aten.cat([x, extra.expand(x.shape[0], 1, -1)], 1) for x, extra in ((k, bias_k), (v, bias_v)))
    q, k, v = (x.unflatten(-1, [num_heads, -1]).transpose(1, 2) for x in (q, k, v))
    k, v = (x if given is None else given.unflatten(0, q.shape[:2]) for x, given in ((k, static_k), (v, static_v)))
    if add_zero_attn:
        k, v = (aten.constant_pad_nd(x, [0, 0, 0, 1]) for x in (k, v))

    added = (bias_k is not None) + add_zero_attn
    trusts_hint = is_causal and key_padding_mask is None and not need_weights
    mask = None if trusts_hint else _joint_mask(q, k.shape[2] - added, attn_mask, key_padding_mask)
    mask = aten.constant_pad_nd(mask, [0, added]) if mask is not None and added else mask
    shares = None
    if need_weights or (training and dropout_p):
        scores = q @ k.mT * (1 / math.sqrt(q.shape[-1]))
        mask = scores.new_full(scores.shape[-2:], -math.inf).triu(1) if trusts_hint else mask
        shares = dropout((scores if mask is None else scores + mask).softmax(-1), dropout_p, training)
        mixed = shares @ v
    else:
        mixed = scaled_dot_product_attention(q, k, v, mask, is_causal=trusts_hint)

    merged = mixed.permute([0, 2, 1, 3] if batch_first or not is_batched else [2, 0, 1, 3]).flatten(2)
    output = aten.linear(merged if is_batched else merged[0], out_proj_weight, out_proj_bias)
    if shares is None or not need_weights:
        return output, None
    shares = shares.mean(1) if average_attn_weights else shares
    return output, shares if is_batched else shares[0]
