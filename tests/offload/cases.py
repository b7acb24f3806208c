"""Programs that every provider is tested on, and the comparison with eager."""

import torch
from torch import nn
from torch.nn import functional as F

import confluir
from tests.helpers import assert_same


def assert_offloaded_matches_eager(provider, source, *args, also=(), **options):
    executable = confluir.compile(source, args, offload=provider, **options)
    with torch.no_grad():
        for given in (args, *also):
            assert_same(executable(*given), source(*given))
    return executable


def regions(executable):
    return [" ".join(op.split(".")[1] for op in region.ops) for region in executable.report.offloaded]


def reasons(executable):
    return [region.reason for region in executable.report.declined]


def mlp():
    return nn.Sequential(nn.Linear(12, 20), nn.ReLU(), nn.Linear(20, 5)).eval()


def batch_norm(channels, **options):
    norm = nn.BatchNorm2d(channels, **options).eval()
    for tensor in (norm.running_mean, *norm.parameters()):
        tensor.data.normal_()
    norm.running_var.uniform_(0.5, 2)
    return norm


# For each: the model, the shape of its input, and the regions.
MILESTONES = {
    "one convolution": (lambda: nn.Conv2d(3, 8, 3, padding=1), (1, 3, 8, 8), ["conv2d"]),
    "two-layer MLP": (mlp, (4, 12), ["linear relu", "linear"]),
    "two convolutions": (lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 4, 3)), (2, 3, 9, 9), ["conv2d"] * 2),
}


class Convolutions(nn.Module):
    REGIONS = (
        *("conv2d _native_batch_norm_legit_no_training relu", "conv2d add relu", "conv2d", "conv2d add"),
        *("conv2d sigmoid", "conv1d tanh", "conv3d", "conv2d", "conv2d"),
    )

    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv2d(3, 8, 3, padding=1, bias=False), batch_norm(8)
        self.grouped, self.depthwise = nn.Conv2d(8, 8, 3, padding=1, groups=2), nn.Conv2d(8, 8, 3, groups=8)
        self.uneven = nn.Conv2d(8, 5, (3, 2), stride=(2, 1), padding=(2, 0), dilation=(1, 3))
        self.line, self.volume = nn.Conv1d(3, 4, 5, stride=2), nn.Conv3d(1, 2, 2, padding=1)
        self.shift = nn.Parameter(torch.randn(5, 1, 1))

    def forward(self, x, kernel):
        y = self.norm(self.first(x)).relu()
        y = (y + self.grouped(y)).relu()
        planes = self.depthwise(y), self.uneven(y) + self.shift, F.conv2d(x, kernel, stride=[2]).sigmoid()
        others = (
            self.line(x.flatten(2)).tanh(),
            self.volume(x[:, None]),
            self.first(x[0]),
            F.conv2d(x[:, :, :2, :2], kernel),
        )
        return planes, others

    @staticmethod
    def inputs(batch=2):
        return torch.randn(batch, 3, 9, 7), torch.randn(4, 3, 2, 2)


class Products(nn.Module):
    REGIONS = (
        *("mm", "mm add", "addmm relu", "addmm", "bmm", "linear gelu", "linear add", "linear", "matmul", "matmul add"),
        *("mm add", "mm", "matmul"),
    )

    def __init__(self):
        super().__init__()
        self.layer, self.weight = nn.Linear(6, 6), nn.Parameter(torch.randn(6, 7))

    def forward(self, a, b, batch):
        column, row = a[:, :1], b[0]
        plain = (
            a.mm(b),
            column + a.mm(self.weight),
            torch.addmm(row, a, b).relu(),
            torch.addmm(row, a, b, alpha=2, beta=3),
        )
        batched = batch.bmm(batch.mT), F.gelu(self.layer(batch)), self.layer(batch) + batch, F.linear(a, a)
        broadcast = batch[:, None] @ batch.mT, batch @ self.weight + batch[:, :1, :1], a.T.mm(a) + a.sum()
        return plain, batched, broadcast, a[:1].mm(b[:, :1]), batch.mT @ self.weight[:4]

    @staticmethod
    def inputs(batch=3):
        return torch.randn(5, 6), torch.randn(6, 7), torch.randn(batch, 4, 6)
