"""Ops that mark branches, loops and checks in a flat trace.

Both sides of a branch, and one step of a loop, are traced in line between these markers. So torch makes them
functional and decomposes them like any other code, and a body needs no list of what it uses from outside.
`nesting.py` moves the nodes into regions afterwards. The ops are only ever run on fake tensors.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import has_side_effect

_LIBRARY = torch.library.Library("confluir_script", "DEF")


def _marker(schema: str) -> Callable[[Callable[..., Any]], Any]:
    def define(fake: Callable[..., Any]) -> Any:
        _LIBRARY.define(fake.__name__ + schema)
        torch.library.register_fake(f"confluir_script::{fake.__name__}", fake, lib=_LIBRARY)
        return getattr(torch.ops.confluir_script, fake.__name__).default

    return define


def _like(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty(tensor.shape)


# An effect is a token that keeps a check, and the regions around it, from being taken for dead code.
@_marker("(Tensor condition, str message) -> Tensor")
def check(condition: Any, message: str) -> Any:
    return _like(condition)


@has_side_effect
@_marker("(Tensor[] effects) -> ()")
def keep(effects: Any) -> None:
    return None


@_marker("(Tensor count, int low, SymInt high) -> Tensor")
def bound(count: Any, low: int, high: Any) -> Any:
    """Its item is a size within these limits, for which memory can be set aside."""
    return _like(count)


@_marker("(Tensor predicate) -> Tensor")
def fork(predicate: Any) -> Any:
    return _like(predicate)


@_marker("(Tensor fork, Tensor[] then, Tensor[] then_effects, Tensor[] otherwise, Tensor[] other_effects) -> Tensor[]")
def join(fork: Any, then: Any, then_effects: Any, otherwise: Any, other_effects: Any) -> Any:
    """An effect, and the results."""

    def size(a: Any, b: Any) -> Any:
        return a if statically_known_true(a == b) else torch.library.get_ctx().new_dynamic_size()

    return [
        _like(fork),
        *(a.new_empty(list(map(size, a.shape, b.shape))) for a, b in zip(then, otherwise, strict=True)),
    ]


@_marker("(Tensor first, SymInt limit, Tensor[] initial) -> Tensor[]")
def enter(first: Any, limit: Any, initial: Any) -> Any:
    """The number of the step, and what the loop carries."""
    return [first.new_empty((), dtype=torch.int64), *map(_like, initial)]


@_marker("(Tensor step, Tensor? again, Tensor[] following, Tensor[] effects) -> Tensor[]")
def leave(step: Any, again: Any, following: Any, effects: Any) -> Any:
    """An effect, and the results. Without `again`, the loop takes every step up to its limit."""
    return [step.new_empty((), dtype=torch.bool), *map(_like, following)]
