"""The op that autograd runs for attention on a CPU. Its gradients are a decomposition of the frontend's."""

from confluir.ir import ops
from confluir.ir.tensor import Tensor
from confluir.lowering.registry import rule
from confluir.lowering.rules.attention import attention, attention_scores, repeat_heads


@rule("aten._scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, dropout: float, is_causal: bool, mask: Tensor | None, scale: float | None
) -> list[Tensor]:
    """The second result has scores of its own: it is rarely used, and sharing them would keep the first from fusing."""
    scores = attention_scores(query, repeat_heads(key, query.shape[-3]), mask, is_causal, scale)
    peak = ops.peak(scores, -1)
    log_total = (scores - peak.unsqueeze(-1)).exp().sum(-1).log() + peak
    result = attention(query, key, value, mask, dropout, is_causal, scale, True)
    return [result, log_total.where(peak != peak.dtype.lowest, 0)]
