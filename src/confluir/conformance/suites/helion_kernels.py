"""Helion kernels, compared with plain PyTorch. Each is a function of loops over buffers, and fills the last."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import helion
import helion.language as hl
import torch

from confluir.api.program import Program
from confluir.conformance.capturing import flattened, to_numpy
from confluir.conformance.cases import Case, Expected, Sampling, Trial
from confluir.conformance.comparison import default_tolerance
from confluir.frontends.helion.internals import BoundView
from confluir.helion.launcher import Launcher


def add(x: torch.Tensor, y: torch.Tensor, out: torch.Tensor) -> None:
    for rows, columns in hl.tile(out.size()):
        out[rows, columns] = x[rows, columns] + y[rows, columns]


def transpose(x: torch.Tensor, out: torch.Tensor) -> None:
    for rows, columns in hl.tile(x.size()):
        out[columns, rows] = x[rows, columns].permute(1, 0)


def matmul(x: torch.Tensor, y: torch.Tensor, out: torch.Tensor) -> None:
    for rows, columns in hl.tile(out.size()):
        total = hl.zeros([rows, columns], dtype=torch.float32)
        for depth in hl.tile(x.size(1)):
            total = torch.addmm(total, x[rows, depth], y[depth, columns])
        out[rows, columns] = total


def softmax(x: torch.Tensor, out: torch.Tensor) -> None:
    for rows in hl.tile(x.size(0)):
        out[rows, :] = torch.softmax(x[rows, :], dim=1)


def rms_norm(x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor) -> None:
    for rows in hl.tile(x.size(0)):
        values = x[rows, :]
        out[rows, :] = values * torch.rsqrt(torch.mean(values * values, dim=1, keepdim=True) + 1e-5) * weight[None, :]


def embedding(ids: torch.Tensor, table: torch.Tensor, out: torch.Tensor) -> None:
    for rows, columns in hl.tile(out.size()):
        out[rows, columns] = table[ids[rows], columns]


def attention(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, out: torch.Tensor) -> None:
    width = hl.specialize(values.size(1))
    for rows in hl.tile(queries.size(0)):
        peak = hl.full([rows], float("-inf"), dtype=torch.float32)
        mass = hl.zeros([rows], dtype=torch.float32)
        mixed = hl.zeros([rows, width], dtype=torch.float32)
        for others in hl.tile(keys.size(0)):
            scores = queries[rows, :] @ keys[others, :].T
            new_peak = torch.maximum(peak, torch.amax(scores, 1))
            weights, decay = torch.exp(scores - new_peak[:, None]), torch.exp(peak - new_peak)
            mass = mass * decay + torch.sum(weights, 1)
            mixed = torch.addmm(mixed * decay[:, None], weights, values[others, :])
            peak = new_peak
        out[rows, :] = mixed / mass[:, None]


def _normal(*shapes: tuple[int, ...]) -> Callable[[], list[torch.Tensor]]:
    return lambda: [torch.randn(shape) for shape in shapes]


# The kernel, its block sizes, which divide none of the lengths, its inputs, and its meaning.
_KERNELS: list[tuple[Any, list[int], Callable[[], list[torch.Tensor]], Any]] = [
    (add, [16, 32], _normal((50, 70), (50, 70)), torch.add),
    (transpose, [16, 32], _normal((50, 70)), torch.t),
    (matmul, [16, 32, 16], _normal((50, 40), (40, 70)), torch.mm),
    (softmax, [8], _normal((50, 70)), partial(torch.softmax, dim=1)),
    (rms_norm, [8], _normal((50, 70), (70,)), lambda x, weight: torch.rms_norm(x, [70], weight, 1e-5)),
    (embedding, [16, 32], lambda: [torch.randint(30, (50,)), torch.randn(30, 70)], lambda ids, table: table[ids]),
    (attention, [16, 32], _normal((50, 16), (70, 16), (70, 16)), lambda q, k, v: (q @ k.T).softmax(1) @ v),
]


def cases(_: Sampling) -> list[Case]:
    return [Case("helion", kernel[0].__name__, "", partial(_capture, *kernel)) for kernel in _KERNELS]


def _capture(
    function: Any, block_sizes: list[int], make: Any, meaning: Any, _: Sequence[None]
) -> tuple[Program, Trial]:
    torch.manual_seed(0)
    result = meaning(*(inputs := make()))
    before, after = [*inputs, torch.zeros(result.shape)], [*inputs, result]
    view = BoundView(helion.kernel(function, backend="confluir", static_shapes=True).bind(tuple(before)))
    launcher = Launcher(view, view.grids()[0], view.complete(helion.Config(block_sizes=block_sizes)))
    order = [function.__code__.co_varnames.index(source) for source in launcher.sources]
    arrays = [to_numpy(after[position]) for position in order]
    expected = [
        Expected(name, "", x, default_tolerance(x.dtype)) for name, x in zip(launcher.sources, arrays, strict=True)
    ]
    program = flattened(Program(launcher.captured([before[position] for position in order])))
    return program, Trial([to_numpy(before[position]) for position in order], expected, on_buffers=True)
