"""Attention and rotary embeddings, written as PyTorch models write them so that they reach the same kernels."""

import math
import operator
from functools import reduce
from typing import Any

from confluir import dtypes
from confluir.formula import Size
from confluir.frontends.onnx.ops.reductions import softmax
from confluir.frontends.onnx.registry import converts
from confluir.frontends.onnx.tensors import dtype_of
from confluir.ir import ops, shapes
from confluir.ir.tensor import Tensor, as_tensor, emit
from confluir.lowering.rules.attention import repeat_heads


def split_heads(x: Tensor, heads: Size) -> Tensor:
    """As [batch, head, position, feature]."""
    if x.rank == 4:
        return x
    if x.rank != 3 or heads == 0:
        raise ValueError(f"expected four dimensions, or three and the number of heads, got {x}")
    return x.reshape([*x.shape[:2], heads, x.shape[2] // heads]).transpose(1, 2)


def joined_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).reshape([x.shape[0], x.shape[2], x.shape[1] * x.shape[3]])


def _mask(given: Tensor | None, conditions: list[Tensor], keys: Size, dtype: dtypes.DType) -> Tensor | None:
    """Boolean if it can be, and otherwise to be added."""
    if given is not None:
        shapes.require(keys - given.shape[-1], f"a mask of {given.shape[-1]} to be no longer than the {keys} keys")
        is_boolean = given.dtype is dtypes.bool_
        given = ops.pad(
            given if is_boolean else given.to(dtype), [0], [keys - given.shape[-1]], not is_boolean and -math.inf
        )
        conditions, given = ([*conditions, given], None) if is_boolean else (conditions, given)
    visible = reduce(operator.and_, conditions) if conditions else None
    return visible if given is None else given if visible is None else given.where(visible, -math.inf)


@converts("Attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int,
    outputs: int,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0,
    softmax_precision: int = 0,
) -> Any:
    q, k, v = split_heads(query, q_num_heads), split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    if (past_key is None) != (past_value is None):
        raise ValueError("past keys and past values go together")
    if past_key is not None and past_value is not None:
        k, v = ops.cat([past_key, k], 2), ops.cat([past_value, v], 2)
    keys, conditions = ops.arange(k.shape[2]), []
    queries = ops.positions(q, 2) + (0 if past_key is None else past_key.shape[2])
    if lengths is not None:
        lengths = lengths.reshape([q.shape[0], 1, 1, 1])
        ops.require_all((lengths >= 0) & (lengths <= k.shape[2]), "a sequence's length is out of range")
        queries, conditions = queries + (lengths - q.shape[2]), [keys < lengths]
    conditions += [keys <= queries] if is_causal else []
    conditions += [keys >= queries - left_window_size] if left_window_size >= 0 else []
    conditions += [keys <= queries + right_window_size] if right_window_size >= 0 else []
    mask = _mask(mask, conditions, k.shape[2], q.dtype)

    operands = [q, repeat_heads(k, q.shape[1]), repeat_heads(v, q.shape[1]).to(q.dtype)]
    stages: list[Tensor] = []
    if softcap or outputs > 3 or q.dtype is not q.dtype.wide or softmax_precision not in (0, 1):
        precision = dtype_of(softmax_precision) if softmax_precision else q.dtype
        stages = _stages(q, operands[1], mask, scale, softcap, precision)
        result = stages[-1] @ operands[2]
    else:
        result = emit("scaled_dot_product_attention", *operands, mask, 0.0, False, scale, False)
    return result if query.rank == 4 else joined_heads(result), k, v, *stages[qk_matmul_output_mode:][:1]


def _stages(
    q: Tensor, k: Tensor, mask: Tensor | None, scale: float | None, softcap: float, precision: dtypes.DType
) -> list[Tensor]:
    """The scores raw, capped, masked and normalized, rounded where the op's definition rounds them."""
    factor = as_tensor(q.shape[3], dtypes.float32).rsqrt() if scale is None else as_tensor(scale, dtypes.float32)
    if q.dtype is q.dtype.wide:
        raw = (q @ k.transpose(2, 3)) * factor
    else:  # scaling first keeps half precision from overflowing
        raw = (q * factor.sqrt().to(q.dtype)) @ (k * factor.sqrt().to(q.dtype)).transpose(2, 3)
    masked = capped = (raw / softcap).tanh() * softcap if softcap else raw
    if mask is not None:
        masked = capped.where(mask, -math.inf) if mask.dtype is dtypes.bool_ else capped + mask
    if precision is dtypes.float16:
        weights = softmax(masked.to(precision), -1).where(ops.peak(masked, -1, keepdim=True) != -math.inf, 0)
    else:
        weights = emit("_safe_softmax", masked.to(precision), -1)
    return [raw, capped, masked, weights.to(q.dtype)]


@converts("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cosines: Tensor,
    sines: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: Size = 0,
) -> Tensor:
    heads = ops.widen(split_heads(x, num_heads))
    *leading, width = heads.shape
    turned = shapes.same_size(width if rotary_embedding_dim == 0 else rotary_embedding_dim, 2 * cosines.shape[-1])
    pair, side = ([turned // 2, 2], -1) if interleaved else ([2, turned // 2], -2)
    tables = [table if positions is None else emit("embedding", table, positions) for table in (cosines, sines)]
    cosines, sines = (ops.widen(table).unsqueeze(1).unsqueeze(side) for table in tables)
    pairs = heads.narrow(3, 0, turned).reshape([*leading, *pair])
    partners = emit("flip", pairs, [side]) * (ops.positions(pairs, side) * 2 - 1)
    result = (pairs * cosines + partners * sines).reshape([*leading, turned])
    result = result if turned == width else ops.cat([result, heads.narrow(3, turned, width - turned)], 3)
    return (result if x.rank == 4 else joined_heads(result)).to(x.dtype)
