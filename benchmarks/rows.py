"""The models and inputs that are measured: f32, batch 1."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np


@dataclass(frozen=True)
class Row:
    title: str
    checkpoint: str
    auto_class: str
    inputs: Callable[[], dict[str, np.ndarray]]
    options: dict[str, object] = field(default_factory=dict)


def _text(length, *, token_types):
    ids = np.random.default_rng(0).integers(1000, 20000, (1, length))
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    return inputs | {"token_type_ids": np.zeros_like(ids)} if token_types else inputs


def _image():
    return {"pixel_values": np.random.default_rng(0).standard_normal((1, 3, 224, 224), dtype=np.float32)}


_MINILM = "sentence-transformers/all-MiniLM-L6-v2"

ROWS = {
    "minilm-128": Row("MiniLM-L6, 128 tokens", _MINILM, "AutoModel", partial(_text, 128, token_types=True)),
    "minilm-16": Row("MiniLM-L6, 16 tokens", _MINILM, "AutoModel", partial(_text, 16, token_types=True)),
    "distilgpt2": Row(
        "DistilGPT2, 64 tokens",
        "distilbert/distilgpt2",
        "AutoModelForCausalLM",
        partial(_text, 64, token_types=False),
        {"use_cache": False},
    ),
    "resnet-50": Row("ResNet-50, 224x224", "microsoft/resnet-50", "AutoModelForImageClassification", _image),
    "vit-base": Row("ViT-B/16, 224x224", "google/vit-base-patch16-224", "AutoModelForImageClassification", _image),
}
