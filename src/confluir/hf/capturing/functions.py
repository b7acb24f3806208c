"""The functions that are traced for a model that generates. Each only calls the model's own `forward`."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers.cache_utils import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from confluir.hf.capturing.traced_cache import LayerKind, fixed_cache, growing_cache


@dataclass(frozen=True)
class Functions:
    model: Any
    layers: Sequence[LayerKind]
    source_layers: Sequence[LayerKind]  # those that attend to the encoder's output
    cache_dtype: torch.dtype

    @property
    def prefix(self) -> str:
        """Of the names of the decoder's arguments."""
        return "decoder_" if self.model.config.is_encoder_decoder else ""

    def remember(self, hidden: torch.Tensor, mask: torch.Tensor) -> list[torch.Tensor]:
        """The decoder runs on one token, and all that does not lead to these keys and values is dropped."""
        cache = EncoderDecoderCache(DynamicCache(), cross := DynamicCache())
        tokens = torch.zeros(hidden.shape[0], 1, dtype=torch.int64)
        self.model(decoder_input_ids=tokens, cache=cache, use_cache=True, **source_arguments(self.model, hidden, mask))
        filled = [layer for layer in cross.layers if layer.keys is not None]
        return [tensor.to(self.cache_dtype) for layer in filled for tensor in (layer.keys, layer.values)]

    def decode(
        self,
        input_ids: torch.Tensor,
        position_ids: torch.Tensor | None,
        past: Any,
        kept: Any,
        seen: Sequence[Any],
        mask: torch.Tensor,
        cache: Sequence[torch.Tensor],
        source: Sequence[torch.Tensor],
        others: Mapping[str, Any],
    ) -> tuple[list[torch.Tensor], Any]:
        """The cache's new tensors, and the rest of the model's output. `others` are further arguments for it."""
        fresh, prefix = input_ids.shape[1], self.prefix
        # What torch is told it need not work out, which takes it long.
        for count in past, *seen:
            torch._check(count >= 0)
        torch._check(past + fresh <= mask.shape[1])
        last = torch.arange(kept) + (fresh - kept)
        growing = growing_cache(self.layers, cache, past, seen)
        arguments: dict[str, Any] = {"cache": growing, "use_cache": True}
        optional = {f"{prefix}attention_mask": mask[:, : past + fresh].long(), f"{prefix}position_ids": position_ids}
        arguments |= {
            name: value for name, value in (optional | {"logits_to_keep": last}).items() if takes(self.model, name)
        }
        if f"{prefix}inputs_embeds" not in others:
            arguments[f"{prefix}input_ids"] = input_ids
        if source:
            arguments["cache"] = EncoderDecoderCache(growing, fixed_cache(self.source_layers, source[2:]))
            arguments |= source_arguments(self.model, *source[:2])
        output = self.model(**arguments, **others, return_dict=True)
        fields = {name: value for name, value in output.items() if name != "cache" and not name.startswith("encoder_")}
        fields |= {} if takes(self.model, "logits_to_keep") else {"logits": output.logits[:, last]}
        return [tensor for layer in growing.layers for tensor in layer.tensors], type(output)(**fields)


def takes(model: Any, name: str) -> bool:
    return name in inspect.signature(model.forward).parameters


def source_arguments(model: Any, hidden: torch.Tensor, mask: torch.Tensor) -> dict[str, Any]:
    masks = {"attention_mask": mask.long()} if model.main_input_name == "input_ids" else {}
    return {"encoder_outputs": BaseModelOutput(last_hidden_state=hidden), **masks}
