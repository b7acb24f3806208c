"""Settings that may be one number, or one for each spatial dimension."""

from collections.abc import Iterable
from typing import Any

from confluir.pi.core.errors import require


def each(value: Any, rank: int, name: str) -> tuple[Any, ...]:
    values = tuple(value) if isinstance(value, Iterable) else (value,)
    require(len(values) in (1, rank), f"{name}: expected one value or {rank}, got {value}")
    return values * (rank // len(values))
