"""Random convolutions and products on oneDNN. `RANDOM_REGIONS=20` runs more programs, `ONEDNN=PATH` another copy."""

import os
import random

import pytest
import torch
from torch.nn import functional as F

from confluir.offload import OneDNN
from tests.offload.cases import assert_offloaded_matches_eager

CASES_IN_A_PROGRAM = 24


def convolution(rng):
    rank, groups = rng.choice([1, 2, 2, 2, 3]), rng.choice([1, 1, 1, 2, 3, 16])
    inputs, outputs = (groups * rng.choice([1, 1, 3, 16, 21] + [70] * (groups == 1)) for _ in range(2))
    window, stride, padding, dilation = ([rng.randint(low, 3) for _ in range(rank)] for low in (1, 1, 0, 1))
    sizes = [
        max((k - 1) * d + 1 - 2 * p, 1) + rng.choice([0, 1, 6])
        for k, p, d in zip(window, padding, dilation, strict=True)
    ]
    operands = [[rng.choice([1, 2]), inputs, *sizes], [outputs, inputs // groups, *window], [outputs]]
    function = getattr(F, f"conv{rank}d")
    return operands[: rng.choice([2, 3])], lambda x, w, b=None: function(x, w, b, stride, padding, dilation, groups)


def product(rng):
    rows, depth, columns = (rng.choice([1, 2, 7, 16, 65, 130]) for _ in range(3))
    batch = [rng.choice([1, 2, 3]) for _ in range(rng.choice([0, 0, 1, 2]))]
    batches = [[rng.choice([1, size, size]) for size in batch][rng.choice([0, 0, 1, 2]) :] for _ in range(2)]
    flips = rng.random() < 0.25, rng.random() < 0.5
    matrices = [(rows, depth), (depth, columns)]
    shapes = [
        [*outer, *(own[::-1] if flip else own)] for outer, own, flip in zip(batches, matrices, flips, strict=True)
    ]
    return shapes, lambda *operands: torch.matmul(
        *(x.mT if flip else x for x, flip in zip(operands, flips, strict=True))
    )


def random_case(rng):
    """Its inputs, and a function of them; the other operands are weights."""
    shapes, anchor = rng.choice([convolution, product])(rng)
    count, result = len(shapes), anchor(*map(torch.ones, shapes)).shape
    for _ in range(rng.choice([0, 1, 1, 2])):
        full = rng.random() < 0.4
        shapes.append([size if full or rng.random() < 0.5 else 1 for size in result][rng.choice([0, 0, 1, 9]) :])
    tensors = [torch.randn(shape) / 3 for shape in shapes]
    varying = [0, *(position for position in range(1, len(shapes)) if rng.random() < 0.4)]
    activation = rng.choice([torch.relu, F.gelu, torch.tanh, torch.sigmoid, torch.neg])

    def run(inputs):
        operands = list((dict(enumerate(tensors)) | dict(zip(varying, inputs, strict=True))).values())
        y = anchor(*operands[:count])
        for addend in operands[count:]:
            y = y + addend
        return activation(y)

    return [tensors[position] for position in varying], run


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_REGIONS", "1"))))
def test_random_regions(seed):
    rng = random.Random(seed)
    inputs, functions = zip(*(random_case(rng) for _ in range(CASES_IN_A_PROGRAM)), strict=True)

    def program(inputs):
        return [function(own) for function, own in zip(functions, inputs, strict=True)]

    executable = assert_offloaded_matches_eager(OneDNN(os.environ.get("ONEDNN")), program, inputs)
    assert len(executable.report.offloaded) == CASES_IN_A_PROGRAM, executable.report
