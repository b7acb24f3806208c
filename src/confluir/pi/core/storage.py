"""Which tensors share memory. The IR has only values, so this is how an update in place shows through every view."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

from confluir.formula import Size, row_major_strides
from confluir.ir.tensor import Tensor as Value
from confluir.ir.tensor import TensorType
from confluir.pi.core.errors import Refused, user_line

serial_numbers = itertools.count()

Strides = tuple[Size, ...]
RESHAPES = ("aten.view", "aten.reshape", "aten.unsqueeze", "aten.squeeze", "aten.squeeze.dim", "aten.squeeze.dims")
PERMUTATIONS = ("aten.permute", "aten.transpose.int", "aten.t")
EXPANSIONS = ("aten.expand", "aten.broadcast_to")


class Lifetime:
    """Of a scope: a function, or the body of a branch or loop. Its values cannot be used once it has ended."""

    def __init__(self) -> None:
        self.serial = next(serial_numbers)


class Storage:
    """The current value of a tensor that is no view: a NumPy array, or an SSA value of `scope`."""

    def __init__(self, value: Value, scope: Lifetime | None, *, is_row_major: bool = True) -> None:
        self.value, self.scope = value, scope
        self.is_row_major = is_row_major  # whether PyTorch is known to lay it out so
        self.serial = next(serial_numbers)
        self._twins: WeakSet[Storage] | None = None
        self._doubt: str | None = None

    def may_share_with(self, other: Storage) -> None:
        """PyTorch would copy or not, depending on a layout that is not known here."""
        if other._twins is None:
            other._twins = WeakSet([other])
        self._twins = other._twins
        self._twins.add(self)

    def note_update(self) -> None:
        for twin in self._twins or ():
            if twin is not self:
                twin._doubt = user_line()

    def require_certain(self) -> None:
        if self._doubt:
            raise Refused(
                f"whether the update in place at {self._doubt} changed this tensor depends, in PyTorch, on whether"
                " reshape, flatten or contiguous copied it. Say which is meant, with view or with clone"
            )


@dataclass(eq=False)
class ViewOp:
    """The op `name`, applied to `parent` or else to the whole storage."""

    parent: ViewOp | None
    name: str
    settings: Sequence[Any]
    type: TensorType
    strides: Strides | None
    scope: Lifetime | None = None  # set if it, or a parent, depends on a number that is not known yet
    # The last value that it was taken of, the result, and the scope of that.
    memo: tuple[Value, Value, Lifetime] | None = None

    @property
    def names(self) -> list[str]:
        return [*(self.parent.names if self.parent else ()), self.name]


def permutation(name: str, settings: Sequence[Any], rank: int) -> list[int]:
    if name == "aten.permute":
        return [dim % rank for dim in settings[0]]
    order = list(range(rank))
    if rank:
        first, second = settings or (0, -1)
        order[first], order[second] = order[second], order[first]
    return order


def strides_after(
    name: str, settings: Sequence[Any], old: Sequence[Size], strides: Strides | None, new: Sequence[Size]
) -> Strides | None:
    """Those of the view `name`, with shape `new`, of a tensor with shape `old`; None if they are not known."""
    if strides is None or name == "aten.view.dtype":
        return strides
    if name in RESHAPES:
        return reshaped_strides(old, strides, new)
    if name in PERMUTATIONS:
        return tuple(strides[dim] for dim in permutation(name, settings, len(old)))
    if name in EXPANSIONS:
        added = len(new) - len(old)
        kept = zip(old, strides, new[added:], strict=True)
        return (*[0] * added, *(0 if size == 1 != wanted else stride for size, stride, wanted in kept))
    if name == "aten.as_strided":
        return tuple(settings[1])
    if name == "aten.diagonal":
        pair = [dim % len(old) for dim in settings[1:]]
        return (*(s for dim, s in enumerate(strides) if dim not in pair), sum(strides[dim] for dim in pair))
    dim = settings[0] % max(len(old), 1)
    if name == "aten.select.int":
        return strides[:dim] + strides[dim + 1 :]
    stepped = tuple(stride * settings[-1] if axis == dim else stride for axis, stride in enumerate(strides))
    return stepped if name == "aten.slice.Tensor" else (*stepped, strides[dim] if strides else 1)


def reshaped_strides(old: Sequence[Size], strides: Strides, new: Sequence[Size]) -> Strides | None:
    """None if no strides can express the new shape, and PyTorch's `reshape` copies."""
    if 0 in old or is_dense(old, strides):
        return row_major_strides(new)
    runs: list[tuple[Size, Size]] = []  # the length and step of each stretch of evenly spaced elements, innermost first
    for size, stride in reversed([pair for pair in zip(old, strides, strict=True) if pair[0] != 1]):
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1] = runs[-1][0] * size, runs[-1][1]
        else:
            runs.append((size, stride))
    result: list[Size] = []
    covered: Size = 1
    for size in reversed(new):
        result.append(covered * runs[0][1] if runs else 1)
        covered *= size
        if runs and covered == runs[0][0]:
            runs, covered = runs[1:], 1
    return None if runs else tuple(reversed(result))


def is_dense(shape: Sequence[Size], strides: Strides) -> bool:
    rows = zip(shape, strides, row_major_strides(shape), strict=True)
    return 0 in shape or all(size == 1 or stride == dense for size, stride, dense in rows)
