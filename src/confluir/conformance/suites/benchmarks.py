"""The layers in which models spend their time, checked and then timed against eager."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn, randn
from torch.nn import functional

from confluir.conformance.cases import Case, Sampling, Tolerance
from confluir.conformance.own_cases import module_case

_TOLERANCE = Tolerance(share=1e-4)
_LAYERS: dict[str, Callable[[], Any]] = {
    "matmul": lambda: (lambda a, b: a @ b, (randn(512, 512), randn(512, 512))),
    "batch_matmul": lambda: (lambda a, b: a @ b, (randn(32, 128, 64), randn(32, 64, 128))),
    "matrix_vector": lambda: (nn.Linear(2048, 2048), (randn(1, 2048),)),
    "mlp": lambda: (nn.Sequential(nn.Linear(384, 1536), nn.GELU(), nn.Linear(1536, 384)), (randn(128, 384),)),
    "convolution": lambda: (nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.ReLU()), (randn(1, 64, 56, 56),)),
    "depthwise_convolution": lambda: (nn.Conv2d(144, 144, 3, padding=1, groups=144), (randn(1, 144, 56, 56),)),
    "max_pool": lambda: (nn.MaxPool2d(3, 2, 1), (randn(1, 64, 112, 112),)),
    "attention": lambda: (lambda *xs: functional.scaled_dot_product_attention(*xs), tuple(randn(3, 1, 12, 256, 64))),
    "softmax": lambda: (nn.Softmax(-1), (randn(1024, 1024),)),
    "layer_norm": lambda: (nn.LayerNorm(768), (randn(1024, 768),)),
    "elementwise": lambda: (lambda a, b: torch.tanh(a * b + 1) * a, (randn(1 << 20), randn(1 << 20))),
    "transpose": lambda: (lambda x: x.T.contiguous(), (randn(1024, 1024),)),
}


def cases(_: Sampling) -> list[Case]:
    return [module_case("benchmarks", name, factory, _TOLERANCE, timed=True) for name, factory in _LAYERS.items()]
