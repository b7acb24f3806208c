"""Inputs that the tests of the rules share."""

import math

import torch

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES = [torch.bool, *INTEGERS, *FLOATS]


def special(dtype=torch.float32):
    return torch.tensor([math.nan, math.inf, -math.inf, -0.0, 0.0, 1.0, -1.0, 0.5, -2.5, 3.5, 20.0], dtype=dtype)


def sample(*shape, dtype=torch.float32):
    """Integers span their whole type, so that a wrong sign or a missing wrap shows."""
    if dtype.is_floating_point:
        return torch.randn(shape).to(dtype)
    if dtype is torch.bool:
        return torch.rand(shape) < 0.5
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, shape, dtype=dtype)


def all_pairs(values):
    return values.repeat_interleave(len(values)), values.repeat(len(values))


def at_least_two(name):
    """A dynamic size for which capture need not try 0 and 1, which takes seconds on a long trace."""
    return torch.export.Dim(name, min=2)
