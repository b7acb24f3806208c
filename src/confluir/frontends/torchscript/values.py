"""What the interpreter holds besides fake tensors, symbolic numbers, and Python's own constants and containers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool
UNINITIALIZED = type("Uninitialized", (), {})()  # a variable on a path that has returned, and so never reads it
UNKNOWN_TEXT = "<a value of the call>"


class Object(dict[str, Any]):
    """An instance of a TorchScript class."""


@dataclass(frozen=True, eq=False)
class Maybe:
    """An optional of which only a call can tell whether it is None."""

    is_present: Any
    value: Any


@dataclass(frozen=True, eq=False)
class Box:
    """A rank-0 tensor whose number is known. A trace computes its sizes in these, and they have to stay formulas."""

    number: Any
    dtype: torch.dtype | None = None  # None for a Python number that a trace passes in place of a tensor

    def tensor(self) -> torch.Tensor:
        return boxed(self.number, self.dtype)


def unboxed(value: Any) -> Any:
    return value.tensor() if isinstance(value, Box) else value


def number_type(value: Any) -> torch.dtype | None:
    if isinstance(value, bool | torch.SymBool):
        return torch.bool
    if isinstance(value, int | torch.SymInt):
        return torch.int64
    return torch.float64 if isinstance(value, float | torch.SymFloat) else None


def boxed(number: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
    return torch.ops.aten.scalar_tensor.default(number, dtype=dtype or number_type(number))


def item(tensor: torch.Tensor) -> Any:
    """Through a copy, because a fake tensor remembers its item, even from a part of the trace that is discarded."""
    return tensor.reshape(()).clone().item()


def depends_on_data(value: Any) -> bool:
    return isinstance(value, SYMBOLIC | torch.Tensor) and bool(free_unbacked_symbols(value))


def settled(value: Any) -> Any:
    """A plain number or truth, where the symbols leave no choice.

    What torch has learned of data does not count, because it may have learned it in one side of a branch.
    """
    if isinstance(value, torch.SymBool) and not depends_on_data(value):
        return True if statically_known_true(value) else False if statically_known_true(torch.sym_not(value)) else value
    return int(value.node.expr) if isinstance(value, torch.SymInt) and value.node.expr.is_Integer else value


def parts_of(value: Any) -> Iterator[Any]:
    """`value` and all that is inside it."""
    yield value
    if isinstance(value, Maybe):
        yield from parts_of(value.value)
    elif isinstance(value, Rows):
        yield value.buffer
    elif isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from parts_of(part)


@dataclass(frozen=True, eq=False)
class Rows:
    """The contents of a list of like tensors whose length is not fixed: the first `count` rows of `buffer`.

    The list holds this as its only element. `bound` follows the most that `count` can be, and that many rows more
    than `count` as `spare` says are known to be free.
    """

    buffer: torch.Tensor
    count: Any
    bound: Any
    spare: Any = 0
    has_numbers: bool = False  # in place of tensors


def rows_of(value: Any) -> Rows | None:
    return value[0] if isinstance(value, list) and value and isinstance(value[0], Rows) else None
