"""The operands and results of each op in the torch dialect, from a table that `tools/generate_schemas.py` writes."""

import json
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple


class Schema(NamedTuple):
    operands: list[list[Any]]  # `[name, type]` or `[name, type, default]`
    results: list[list[str]]  # `[name, type]`
    keyword_only: int = 0  # how many of the last operands Python takes by name alone
    lengths: Mapping[str, int] = MappingProxyType({})  # the lists that a single number may stand for
    is_foreign: bool = False  # the dialect lacks the op, so it is written as a `torch.operator`


@cache
def table() -> dict[str, Schema]:
    entries = json.loads(Path(__file__).with_suffix(".json").read_text())
    return {name: Schema(**entry) for name, entry in entries.items()}


def in_dialect(name: str) -> bool:
    return name in table() and not table()[name].is_foreign


def operand_types(name: str) -> list[str]:
    return [row[1] for row in table()[name].operands]


def bind(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """All operands in order, defaults included."""
    operands = table()[name].operands
    rows = operands[len(args) :]
    unknown = kwargs.keys() - {row[0] for row in rows}
    missing = [row[0] for row in rows if len(row) < 3 and row[0] not in kwargs]
    if unknown or missing or len(args) > len(operands):
        raise TypeError(f"{name} takes ({', '.join(row[0] for row in operands)})")
    return [*args, *(kwargs.get(row[0], row[-1]) for row in rows)]
