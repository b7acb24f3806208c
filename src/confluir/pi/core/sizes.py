"""Shapes, and what can be said of sizes without knowing them."""

from __future__ import annotations

from typing import Any

from confluir import formula
from confluir.formula import UNBOUNDED, is_equal, product
from confluir.ir import locations
from confluir.pi.core.errors import user_frames
from confluir.pi.core.symbolic import Scalar, demand, is_integer, unwrap, wrap


class Size(tuple[Any, ...]):
    """The shape of a tensor."""

    def __repr__(self) -> str:
        return f"pi.Size({list(self)})"

    def __getitem__(self, key: Any) -> Any:
        return Size(super().__getitem__(key)) if isinstance(key, slice) else super().__getitem__(key)

    def __add__(self, other: Any) -> Size:
        return Size(super().__add__(other))

    def numel(self) -> Any:
        return wrap(product(map(unwrap, self)))


def sym_max(a: Any, b: Any) -> Any:
    """The larger of two sizes, which unlike `max` does not hold the program to the example's order."""
    return wrap(formula.maximum(unwrap(a), unwrap(b))) if is_integer(a) and is_integer(b) else max(a, b)


def sym_min(a: Any, b: Any) -> Any:
    """The smaller of two sizes, which unlike `min` does not hold the program to the example's order."""
    return wrap(formula.minimum(unwrap(a), unwrap(b))) if is_integer(a) and is_integer(b) else min(a, b)


def size_from(number: Scalar, low: int = UNBOUNDED) -> Any:
    """An integer that the program computes, as a size."""
    from confluir.ir import control  # loads dialects, which is slow

    with locations.from_frames(user_frames()):
        return wrap(control.measure(unwrap(number), low))


def demand_equal(a: Any, b: Any, what: str) -> None:
    demand(is_equal(unwrap(a), unwrap(b)), f"{what} to be {b}, got {a}" if isinstance(a, int) else f"{what} {a} == {b}")
