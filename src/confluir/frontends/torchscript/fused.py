"""The fused kernels that torch.nn's transformer layers call in TorchScript, written out."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

_PADDING_MASK = 1


def _attention(
    query: Any, key: Any, value: Any, width: int, heads: int, weight: Any, bias: Any, *rest: Any
) -> tuple[Any, Any]:
    out_weight, out_bias, mask, needs_weights, averages, mask_kind = rest
    projections = zip((query, key, value), weight.chunk(3), bias.chunk(3), strict=True)
    q, k, v = (functional.linear(*each).unflatten(-1, (heads, -1)).transpose(1, 2) for each in projections)
    scores = (q * (width // heads) ** -0.5) @ k.transpose(-1, -2)
    if mask is not None:
        mask = mask[:, None, None] if mask_kind == _PADDING_MASK else mask
        scores = scores + mask if mask.is_floating_point() else scores.masked_fill(mask.bool(), -torch.inf)
    weights = scores.softmax(-1)
    output = functional.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return output, (weights.mean(1) if averages else weights) if needs_weights else None


def _encoder_layer(x: Any, width: int, heads: int, *rest: Any) -> Any:
    projections, (uses_gelu, normalizes_first, epsilon) = rest[:4], rest[4:7]
    norms, linears, (mask, mask_kind) = (rest[7:9], rest[9:11]), (rest[11:13], rest[13:15]), rest[15:]

    def attend(x: Any) -> Any:
        return _attention(x, x, x, width, heads, *projections, mask, False, False, mask_kind)[0]

    def feed_forward(x: Any) -> Any:
        hidden = functional.linear(x, *linears[0])
        return functional.linear(functional.gelu(hidden) if uses_gelu else hidden.relu(), *linears[1])

    for block, (scale, shift) in zip((attend, feed_forward), norms, strict=True):
        if normalizes_first:
            x = x + block(functional.layer_norm(x, [width], scale, shift, epsilon))
        else:
            x = functional.layer_norm(x + block(x), [width], scale, shift, epsilon)
    return x


FUSED: dict[str, Callable[..., Any]] = {
    "aten._native_multi_head_attention": _attention,
    "aten._transformer_encoder_layer_fwd": _encoder_layer,
    "aten._nested_tensor_from_mask_left_aligned": lambda *_: False,  # which keeps the encoder to dense tensors
}
