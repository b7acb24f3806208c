"""The decorator for a user's own cases."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from confluir.conformance.cases import Case, Tolerance
from confluir.errors import InputError

SUITE = "own"

_collections: list[list[Case]] = []


def case(
    factory: Callable[[], Any] | None = None,
    *,
    name: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    dynamic_shapes: Any = None,
    timed: bool = False,
) -> Any:
    """Makes a case of a function that returns `(source, args)`, `(source, kwargs)` or `(source, args, kwargs)`."""
    if factory is None:
        return partial(case, name=name, rtol=rtol, atol=atol, dynamic_shapes=dynamic_shapes, timed=timed)
    if not callable(factory):
        raise InputError(f"case: expected a function, got {factory!r}; a name is given as name=")
    if (rtol is None) != (atol is None) or not all(0 <= (amount or 0) < math.inf for amount in (rtol, atol)):
        raise InputError(f"case: give both rtol and atol, finite and not negative, or neither; got {rtol}, {atol}")
    tolerance = None if rtol is None or atol is None else Tolerance(rtol, atol)
    made = module_case(SUITE, name or factory.__name__, factory, tolerance, dynamic_shapes, timed)
    for collection in _collections:
        collection.append(made)
    return factory


@contextlib.contextmanager
def collecting() -> Iterator[list[Case]]:
    """The cases that are defined meanwhile."""
    _collections.append([])
    try:
        yield _collections[-1]
    finally:
        _collections.pop()


def module_case(
    suite: str,
    name: str,
    factory: Callable[[], Any],
    tolerance: Tolerance | None = None,
    dynamic_shapes: Any = None,
    timed: bool = False,
) -> Case:
    def samples() -> list[Any]:
        import torch

        torch.manual_seed(0)
        match factory():
            case [source, Mapping() as kwargs]:
                return [(source, (), kwargs)]
            case [source, tuple() | list() as args]:
                return [(source, args, {})]
            case [source, tuple() | list() as args, Mapping() as kwargs]:
                return [(source, args, kwargs)]
        raise InputError(f"{name} must return (source, args), (source, kwargs) or (source, args, kwargs)")

    def capture(chosen: Any) -> Any:
        from confluir.conformance.capturing import capture_module

        ((source, args, kwargs),) = chosen
        return capture_module(source, args, kwargs, tolerance, dynamic_shapes, timed)

    return Case(suite, name, "", capture, samples)
