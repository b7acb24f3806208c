"""Whole models with seeded random weights, so that nothing is downloaded."""

from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from confluir.conformance.cases import Case, NotApplicableError, Sampling, Tolerance
from confluir.conformance.own_cases import module_case

_TOLERANCE = Tolerance(share=1e-3)
_IMAGE = (3, 224, 224)
_IMAGE_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "resnet": ("ResNet", {"layer_type": "basic", "depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]}),
    "mobilenet": ("MobileNetV2", {}),
    "efficientnet": ("EfficientNet", {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280}),
}
_TORCHVISION = ("resnet18", "resnet50", "mobilenet_v2", "mobilenet_v3_small", "efficientnet_b0")
_ENCODER = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 1024}
_DECODER = {"n_embd": 256, "n_layer": 4, "n_head": 4, "use_cache": False}


def cases(_: Sampling) -> list[Case]:
    factories: dict[str, Any] = {name: partial(_image_model, *recipe) for name, recipe in _IMAGE_MODELS.items()}
    factories |= {"bert": _bert, "gpt2": _gpt2}
    if find_spec("torchvision") is not None:
        factories |= {f"torchvision.{name}": partial(_torchvision, name) for name in _TORCHVISION}
    return [module_case("models", name, factory, _TOLERANCE, timed=True) for name, factory in factories.items()]


def _transformer(family: str, head: str, settings: dict[str, Any]) -> Any:
    transformers = import_module("transformers")
    return getattr(transformers, family + head)(getattr(transformers, f"{family}Config")(**settings)).eval()


def _image_model(family: str, settings: dict[str, Any]) -> Any:
    return _calibrated(_transformer(family, "ForImageClassification", {"num_labels": 1000, **settings}))


def _torchvision(name: str) -> Any:
    try:
        models = import_module("torchvision.models")
    except Exception as error:  # one that was built for another torch raises RuntimeError
        raise NotApplicableError(f"torchvision is installed, but cannot be imported: {error}") from error
    return _calibrated(models.get_model(name))


def _calibrated(model: torch.nn.Module) -> Any:
    """With batch norm's initial statistics a deep network's signal dies out, and any answer near 0 would pass."""
    model.eval()
    for norm in model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.reset_parameters()
            norm.train().momentum = 1.0
    with torch.no_grad():
        model(torch.randn(2, *_IMAGE))
    return model.eval(), (torch.randn(1, *_IMAGE),)


def _bert() -> Any:
    mask = (torch.arange(64) < torch.tensor([[64], [40]])).long()
    return _transformer("Bert", "Model", _ENCODER), {"input_ids": torch.randint(30000, (2, 64)), "attention_mask": mask}


def _gpt2() -> Any:
    return _transformer("GPT2", "LMHeadModel", _DECODER), {"input_ids": torch.randint(50000, (1, 32))}
