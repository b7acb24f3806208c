"""The models and inputs that are measured, in f32."""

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
    part: str = ""  # the submodule that is measured
    is_pretrained: bool = True  # or else `checkpoint` names a configuration, and the weights are seeded
    dynamic: tuple[str, ...] = ()  # names for the first dimensions of every input, which are then dynamic


def _text(length, *, token_types, batch=1):
    ids = np.random.default_rng(0).integers(1000, 20000, (batch, length))
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    return inputs | {"token_type_ids": np.zeros_like(ids)} if token_types else inputs


def _normal(name, *shape):
    return {name: np.random.default_rng(0).standard_normal(shape, dtype=np.float32)}


_image = partial(_normal, "pixel_values", 1, 3, 224, 224)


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

OTHER_ROWS = {
    "minilm-batch-8": Row(
        "MiniLM-L6, 8 x 128 tokens", _MINILM, "AutoModel", partial(_text, 128, token_types=True, batch=8)
    ),
    "minilm-dynamic": Row(
        "MiniLM-L6, dynamic, 100 tokens",
        _MINILM,
        "AutoModel",
        partial(_text, 100, token_types=True),
        dynamic=("batch", "length"),
    ),
    "mobilenet-v2": Row(
        "MobileNetV2, 224x224", "mobilenet_v2", "AutoModelForImageClassification", _image, is_pretrained=False
    ),
    "whisper-encoder": Row(
        "Whisper-tiny's encoder",
        "openai/whisper-tiny",
        "AutoModel",
        partial(_normal, "input_features", 1, 80, 3000),
        part="encoder",
    ),
    "tiny-mlp": Row("MLP, 32-64-10", "", "", partial(_normal, "x", 1, 32)),
}
ALL_ROWS = ROWS | OTHER_ROWS
