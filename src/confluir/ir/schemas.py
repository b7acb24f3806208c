"""The operands of each op in the torch dialect, from a table that `tools/generate_schemas.py` writes."""

import json
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import Any


@cache
def _table() -> dict[str, list[list[Any]]]:
    """For each op, a row `[name, type]` or `[name, type, default]` for each operand."""
    return json.loads((files("confluir.ir") / "schemas.json").read_text())


def in_dialect(name: str) -> bool:
    return name in _table()


def operand_types(name: str) -> list[str]:
    return [row[1] for row in _table()[name]]


def bind(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """All operands in order, defaults included."""
    rows = _table()[name][len(args) :]
    unknown = kwargs.keys() - {row[0] for row in rows}
    missing = [row[0] for row in rows if len(row) < 3 and row[0] not in kwargs]
    if unknown or missing or len(args) > len(_table()[name]):
        raise TypeError(f"{name} takes ({', '.join(row[0] for row in _table()[name])})")
    return [*args, *(kwargs.get(row[0], row[-1]) for row in rows)]
