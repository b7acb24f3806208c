"""Whole models in the styles that people write them, with nothing changed but the library."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch as real_torch

import confluir
from confluir import pi
from tests.helpers import assert_same
from tests.pi.twins import plain


def decoder(torch, nn, F):
    @dataclass
    class Output:
        logits: torch.FloatTensor | None
        loss: torch.Tensor

    class Block(nn.Module):
        def __init__(self, width, heads, longest):
            super().__init__()
            self.heads = heads
            self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width, bias=False)
            self.gain = nn.Parameter(torch.Tensor(width).fill_(1.0))
            self.register_buffer("mask", torch.tril(torch.ones(longest, longest)).view(1, 1, longest, longest))
            speeds = 1.0 / (100 ** (torch.arange(0, width // heads, 2).float() / (width // heads)))
            self.register_buffer("speeds", speeds, persistent=False)
            self.weights = None

        def rotate(self, x):
            angles = torch.outer(torch.arange(x.shape[-2], device=x.device).type_as(self.speeds), self.speeds)
            angles = torch.cat((angles, angles), dim=-1)
            first, second = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
            return x * angles.cos() + torch.cat((-second, first), dim=-1) * angles.sin()

        def forward(self, x):
            B, T, C = x.size()
            normed = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.gain
            q, k, v = (y.view(B, T, self.heads, -1).transpose(1, 2) for y in self.qkv(normed).split(C, dim=2))
            q = q.contiguous()
            q *= 1.0 / math.sqrt(k.size(-1))
            scores = self.rotate(q) @ self.rotate(k).transpose(-2, -1)
            scores = scores.masked_fill(self.mask[:, :, :T, :T] == 0, torch.finfo(scores.dtype).min)
            self.weights = F.softmax(scores, dim=-1, dtype=torch.float32).to(q.dtype)
            return x + self.out((self.weights @ v).transpose(1, 2).contiguous().view(B, T, C))

    class Decoder(nn.Module):
        def __init__(self, words=11, width=8, longest=16):
            super().__init__()
            self.parts = nn.ModuleDict({"words": nn.Embedding(words, width), "drop": nn.Dropout(0.1)})
            self.blocks = nn.ModuleList([Block(width, 2, longest) for _ in range(2)])
            self.head = nn.Linear(width, words, bias=False)
            self.parts.words.weight = self.head.weight
            table, position = torch.zeros(longest, width), torch.arange(0, longest, dtype=torch.float).unsqueeze(1)
            step = torch.exp(torch.arange(0, width, 2) * -(math.log(10000.0) / width))
            table[:, 0::2], table[:, 1::2] = torch.sin(position * step), torch.cos(position * step)
            self.table = table.unsqueeze(0)
            self.apply(self._initialize)

        def _initialize(self, module):
            if isinstance(module, nn.Linear):
                module.weight.data.normal_(mean=0.0, std=0.5)

        @torch.no_grad()
        def forward(self, ids):
            assert ids.size(1) <= self.table.size(1), f"{ids.size(1)} tokens are too many"
            x = self.parts.drop(self.parts.words(ids) + self.table[:, : ids.size(1)].requires_grad_(False))
            for block in self.blocks:
                x = block(x)
            logits = self.head(x)
            loss = F.cross_entropy(logits[:, :-1].reshape(-1, logits.size(-1)), ids[:, 1:].flatten(), reduction="sum")
            return vars(Output(logits[:, [-1], :], loss))

    return Decoder(), lambda rows, columns: np.arange(rows * columns).reshape(rows, columns) * 7 % 11, (0, 1)


def segmenter(torch, nn, F):
    class Segmenter(nn.Module):
        def __init__(self):
            super().__init__()
            self.down = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
            self.token = nn.Parameter(nn.init.trunc_normal_(torch.zeros(1, 1, 8), std=0.02))
            self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
            self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Hardsigmoid())
            self.up, self.head = nn.ConvTranspose2d(8, 4, 2, stride=2), nn.Conv2d(12, 2, 1)

        def forward(self, image):
            skip = self.down(image)
            x = F.max_pool2d(skip, 2)
            n, c, h, w = x.shape
            tokens = torch.cat([self.token.expand(n, -1, -1), x.flatten(2).permute(0, 2, 1)], dim=1)
            tokens = tokens + self.attention(tokens, tokens, tokens, need_weights=False)[0]
            x = tokens[:, 1:].transpose(1, 2).reshape(n, c, h, w)
            x = self.up(x * self.gate(x))
            rows, columns = skip.size()[2] - x.size()[2], skip.size()[3] - x.size()[3]
            x = F.pad(x, [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2])
            logits = self.head(torch.cat([skip, x], 1))
            logits[:, 0] -= logits[:, 1]
            return F.interpolate(logits, size=tuple(2 * size for size in image.shape[-2:]), mode="bilinear")

    def image(rows, columns):
        return np.random.default_rng(0).standard_normal((2, 3, rows + 2, columns), np.float32)

    return Segmenter(), image, (2, 3)


def twins(make):
    (theirs, _, _), (ours, sample, dims) = (make(lib, lib.nn, lib.nn.functional) for lib in (real_torch, pi))
    ours.load_state_dict(theirs.state_dict())
    return ours.eval(), lambda x: _values(theirs.eval()(real_torch.from_numpy(x))), sample, dims


def _values(result):
    return plain(list(result.values()) if isinstance(result, dict) else result)


@pytest.mark.parametrize("make", [decoder, segmenter])
def test_computed_at_once(make):
    model, expected, sample, _ = twins(make)
    assert_same(_values(model(pi.from_numpy(sample(3, 5)))), expected(sample(3, 5)))


@pytest.mark.parametrize("make", [decoder, pytest.param(segmenter, marks=pytest.mark.slow)])
def test_compiled_for_any_size(make):
    model, expected, sample, dims = twins(make)
    executable = confluir.compile(model, (sample(1, 4),), dynamic_shapes=[{dim: f"size{dim}" for dim in dims}])
    for sizes in [(1, 2), (3, 5), (6, 16)]:
        assert_same(_values(executable(sample(*sizes))), expected(sample(*sizes)))
