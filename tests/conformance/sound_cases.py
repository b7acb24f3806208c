"""What crosses the boundary of a function in a form of its own, and the layers of a small network."""

import torch
from torch import nn

from confluir.conformance import case


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.full((3,), 2.0))

    def forward(self, x, *, z, small, half):
        self.total += x
        x.mul_(3)
        return {"total": self.total * 2, "z": z * z, "small": small + 100, "half": half * 2, "sum": x.sum().item()}


@case
def boundary():
    z, small = torch.randn(2, dtype=torch.complex64), torch.tensor([1, 120], dtype=torch.uint8)
    return Counter(), (torch.randn(3),), {"z": z, "small": small, "half": torch.randn(4).bfloat16()}


@case(rtol=1e-4, atol=1e-5, timed=True)
def network():
    features = [nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(*features, nn.Linear(128, 6), nn.LayerNorm(6), nn.Softmax(1)).eval(), (
        torch.randn(2, 3, 8, 8),
    )
