"""Settings that may be one number, or one for each spatial dimension."""

from collections.abc import Callable, Iterable
from typing import Any

from confluir.pi.core.errors import require


def each(value: Any, rank: int, name: str) -> tuple[Any, ...]:
    values = tuple(value) if isinstance(value, Iterable) else (value,)
    require(len(values) in (1, rank), f"{name}: expected one value or {rank}, got {value}")
    return values * (rank // len(values))


def for_each_rank(make: Callable[[int], Any]) -> list[Any]:
    """The functions for one, two and three dimensions, named after `make`."""
    functions = [make(rank) for rank in (1, 2, 3)]
    for rank, function in enumerate(functions, 1):
        function.__name__ = function.__qualname__ = f"{make.__name__.lstrip('_')}{rank}d"
    return functions
