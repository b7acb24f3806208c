"""The op that autograd runs for attention on a CPU, and its gradients."""

from typing import Any

from confluir.ir.ops import widen
from confluir.ir.tensor import Tensor
from confluir.lowering.registry import rule
from confluir.lowering.rules.attention import attention, attention_scores, scaled, shared
from confluir.lowering.rules.normalization import safe_softmax


@rule("aten._scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, dropout: float, is_causal: bool, mask: Tensor | None, scale: float | None
) -> list[Tensor]:
    """The second result has scores of its own: it is rarely used, and sharing them would keep the first from fusing."""
    scores = attention_scores(query, shared(key, query.shape[-3]), mask, is_causal, scale)
    peak = scores.amax(-1)
    log_total = (scores - peak.unsqueeze(-1)).exp().sum(-1).log() + peak
    result = attention(query, key, value, mask, dropout, is_causal, scale, True)
    return [result, log_total.where(peak != peak.dtype.lowest, 0)]


@rule("aten._scaled_dot_product_flash_attention_for_cpu_backward")
def flash_attention_backward(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> list[Tensor]:
    """Computing the weights again is cheaper than storing them."""
    result, _, _, is_causal, mask, scale = rest
    batch, heads, length, width = query.shape
    keys, values, grad = widen(shared(key, heads)), widen(shared(value, heads)), widen(grad)
    weights = safe_softmax(attention_scores(query, keys, mask, is_causal, scale), -1)
    of_weights = grad @ values.transpose(-1, -2) - (grad * widen(result)).sum(-1, keepdim=True)
    of_scores = scaled(weights * of_weights, scale, width)

    def over_queries(left: Tensor, right: Tensor, like: Tensor) -> Tensor:
        """Heads that share a key add to its gradient as further queries would."""
        rows = [batch, like.shape[1], heads // like.shape[1] * length]
        left, right = (x.reshape([*rows, x.shape[-1]]) for x in (left, right))
        return (left.transpose(-1, -2) @ right).to(like.dtype)

    of_key, of_value = over_queries(of_scores, widen(query), key), over_queries(weights, grad, value)
    return [(of_scores @ keys).to(query.dtype), of_key, of_value]
