"""Small programs that every output type has to express, each with its arguments."""

import torch
from torch import nn
from torch.nn import functional as F


def mlp(dtype=torch.float32):
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4), nn.Softmax(-1))
    return model.to(dtype), (torch.randn(3, 8, dtype=dtype),)


def cnn():
    norm = nn.BatchNorm2d(4)
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    convolutions = nn.Conv2d(3, 4, 3, padding=1), norm, nn.ReLU(), nn.Conv2d(4, 4, 3, groups=4, padding=1)
    pools = nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(3, 2, 1, ceil_mode=True), nn.AdaptiveAvgPool2d((3, 1))
    return nn.Sequential(*convolutions, *pools, nn.Flatten(), nn.Linear(12, 2)).eval(), (torch.randn(2, 3, 16, 16),)


def transformer():
    embedding, block = nn.Embedding(20, 8), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    tokens = torch.tensor([[3, 19, 7, 0, 0], [1, 2, 3, 4, 5]])
    return (lambda tokens: block(embedding(tokens), src_key_padding_mask=tokens == 0)), (tokens,)


def unsigned():
    def source(x):
        return torch.cat([-x.abs()] * 2).sum(), x > 100, x // 3, x.float() / 255, x.max(), x + torch.full_like(x, 200)

    return source, (torch.tensor([200, 200, 7], dtype=torch.uint8),)


def boolean():
    def source(a, b, x):
        return a & ~b, a + b, a.sum(), a.any(), torch.where(a ^ b, x, -1.0), x.bool(), a.float()

    return source, (torch.tensor([True, True, False]), torch.tensor([True, False, False]), torch.tensor([0.25, 0, -3]))


def indexing():
    def source(x, i):
        reads = x[i], x[:, i], x[i[:, None], i], x.gather(1, i.abs().expand(2, 3)), x.index_select(1, i.abs())
        return *reads, x[1::2, -1], x.select_scatter(x[0], 0, 2), x.slice_scatter(x[:, :2], 1, 1, 5, 2)

    return source, (torch.randn(4, 5), torch.tensor([-1, 0, 2]))


def arithmetic():
    def source(x, n):
        floats = x.erfc(), x**2, x % 0.7, F.silu(x), x.masked_fill(x < 0, -torch.inf), x.var(1), x.cumsum(1)
        integers = n // 2, n % 3, n.fmod(3), n**2, n + (1 << 40), n.relu(), -n
        return *floats, *integers, (x * 3).long(), n / 2, x.argmax(1), (x * 1e-6).expm1(), torch.arange(0, 2, 0.5) + x

    return source, (torch.randn(3, 4), torch.tensor([-7, 5, 1 << 20]))


SAMPLES = {
    "mlp": mlp,
    "f16": lambda: mlp(torch.float16),
    "bf16": lambda: mlp(torch.bfloat16),
    "cnn": cnn,
    "transformer": transformer,
    "unsigned": unsigned,
    "boolean": boolean,
    "indexing": indexing,
    "arithmetic": arithmetic,
}
