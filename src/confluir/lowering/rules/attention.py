"""Attention as matmul, softmax and matmul. The code generator finds that pattern, whoever wrote it, and fuses it."""

import math

from confluir import dtypes
from confluir.errors import UnsupportedError
from confluir.formula import Size
from confluir.ir import ops
from confluir.ir.tensor import Tensor
from confluir.lowering.registry import rule
from confluir.lowering.rules.normalization import safe_softmax


@rule("aten.scaled_dot_product_attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    if dropout:
        raise UnsupportedError("dropout is active; call model.eval() first")
    if enable_gqa:
        key, value = _shared(key, query.shape[-3]), _shared(value, query.shape[-3])
    scores = ops.widen(query) @ ops.widen(key).transpose(-1, -2)
    width = query.shape[-1]
    if scale is None:
        scores *= 1 / math.sqrt(width or 1) if isinstance(width, int) else ops.full((), width, scores.dtype).rsqrt()
    elif scale != 1:
        scores *= scale
    if is_causal:
        scores = scores.where(ops.positions(scores, -1) <= ops.positions(scores, -2), -math.inf)
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype is dtypes.bool_ else scores + mask.to(scores.dtype)
    return (safe_softmax(scores, -1) @ ops.widen(value)).to(query.dtype)


def _shared(x: Tensor, heads: Size) -> Tensor:
    """Repeat each head for the group of query heads that shares it."""
    *batch, own, length, width = x.shape
    return x.unsqueeze(-3).expand([*batch, own, heads // own, length, width]).reshape([*batch, heads, length, width])
