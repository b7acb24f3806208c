"""The backward pass of attention, as a decomposition.

A rule would not do: autograd has to see that the forward op's second result goes unused, or it would store that, and
attention would no longer be one kernel. Computing the weights again is also cheaper than storing them.
"""

import math
from typing import Any

import torch


def attention_backward(
    grad: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    result: torch.Tensor,
    log_totals: torch.Tensor,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: torch.Tensor | None = None,
    scale: Any = None,
) -> tuple[torch.Tensor, ...]:
    (batch, heads, length, width), (_, groups, keys, _) = query.shape, key.shape
    dtype, scale = query.dtype, width**-0.5 if scale is None else scale

    def grouped(x: torch.Tensor) -> torch.Tensor:
        """Heads that share a key count as further queries of one head."""
        return x.to(torch.promote_types(dtype, torch.float32)).reshape(batch, groups, -1, x.shape[-1])

    grad, query, key, value, result = map(grouped, (grad, query, key, value, result))
    scores = (query @ key.mT * scale).view(batch, heads, length, keys)
    if is_causal:
        rows, columns = (torch.arange(count, device=query.device) for count in (length, keys))
        scores = scores.masked_fill(columns > rows.unsqueeze(1), -math.inf)
    weights = grouped(torch._safe_softmax(scores if attn_mask is None else scores + attn_mask, -1))
    of_scores = weights * (grad @ value.mT - (grad * result).sum(-1, keepdim=True)) * scale
    gradients = (of_scores @ key).view(batch, heads, length, width), of_scores.mT @ query, weights.mT @ grad
    # The op lays its results out with the heads inside the positions.
    return tuple(x.to(dtype).transpose(1, 2).contiguous().transpose(1, 2) for x in gradients)
