"""Lists of like tensors whose length is known only at run time, such as the outputs that a loop collects."""

from collections.abc import Iterable
from functools import reduce
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from confluir.errors import UnsupportedError
from confluir.frontends.torchscript.machine import Machine
from confluir.frontends.torchscript.values import Rows, boxed, depends_on_data, item, rows_of, settled, unboxed


def largest(sizes: Iterable[Any]) -> Any:
    def pick(a: Any, b: Any) -> Any:
        return a if statically_known_true(a >= b) else b if statically_known_true(b >= a) else torch.sym_max(a, b)

    return settled(reduce(pick, sizes))


def smallest(sizes: Iterable[Any]) -> Any:
    return settled(-largest(-size for size in sizes))


def grown(buffer: torch.Tensor, size: Any, dim: int = 0) -> torch.Tensor:
    if statically_known_true(buffer.shape[dim] == size):
        return buffer
    if statically_known_true(buffer.shape[dim] == 0):
        return torch.zeros([*buffer.shape[:dim], size, *buffer.shape[dim + 1 :]], dtype=buffer.dtype)
    return torch.constant_pad_nd(buffer, [0, 0] * (buffer.dim() - 1 - dim) + [0, size - buffer.shape[dim]])


def leading(buffer: torch.Tensor, count: Any, dim: int = 0) -> torch.Tensor:
    if statically_known_true(count == buffer.shape[dim]):
        return buffer
    torch._check(count >= 0)
    torch._check(count <= buffer.shape[dim])
    return buffer.narrow(dim, 0, count)


def spell_out(items: list[Any]) -> list[Any]:
    """Make it an ordinary list, for an op that knows no other."""
    if (rows := rows_of(items)) is not None:
        if depends_on_data(rows.count):
            raise UnsupportedError("a list whose length depends on data can only be indexed, or made one tensor")
        items[:] = [_row(rows, position) for position in range(rows.count)]
    return items


def append(machine: Machine, items: list[Any], new: Any) -> None:
    rows = items[0]
    new = boxed(new) if rows.has_numbers else unboxed(new)
    if new.dtype != rows.buffer.dtype or not statically_known_true(sym_eq(new.shape, rows.buffer.shape[1:])):
        spell_out(items).append(new)
        return
    is_full = not statically_known_true(rows.spare >= 1)
    buffer = grown(rows.buffer, rows.buffer.shape[0] + is_full)
    buffer = torch.select_scatter(buffer, new, 0, rows.count)
    machine.memory.may_be(buffer, machine.memory.origins([rows.buffer, new]))
    items[0] = Rows(buffer, rows.count + 1, rows.bound + 1, settled(rows.spare + is_full - 1), rows.has_numbers)


def get(machine: Machine, rows: Rows, index: Any) -> Any:
    if statically_known_true(rows.count == rows.buffer.shape[0]):
        return _row(rows, index)
    machine.check((index < rows.count) & (index >= -rows.count), "a list's index to be in range")
    is_from_end = settled(index < 0)
    return _row(rows, index + rows.count * is_from_end if type(is_from_end) is bool else index % rows.count)


def stack(machine: Machine, rows: Rows, dim: int) -> torch.Tensor:
    machine.check(rows.count > 0, "a list of tensors not to be empty")
    return leading(rows.buffer, rows.count).movedim(0, dim).clone(memory_format=torch.contiguous_format)


def cat(machine: Machine, rows: Rows, dim: int) -> torch.Tensor:
    dim %= rows.buffer.dim() - 1
    return stack(machine, rows, dim).flatten(dim, dim + 1)


def _row(rows: Rows, index: Any) -> Any:
    return item(rows.buffer.select(0, index)) if rows.has_numbers else rows.buffer.select(0, index)
