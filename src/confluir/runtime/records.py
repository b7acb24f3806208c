"""Turns the dataclasses that describe compiled code into JSON values and back, as their type hints say.

Saved files hold these records, so the names, types and defaults of their fields are part of the file format: a field
may be added, with a default that means what older files meant, and nothing else may change.
"""

import dataclasses
import types
import typing
from collections.abc import Mapping, Sequence
from functools import cache, reduce
from typing import Any, Literal, NamedTuple

import numpy as np

from confluir import dtypes
from confluir.dtypes import DType
from confluir.errors import ArtifactError
from confluir.formula import Atom, Formula, Operation, Size, Symbol, terms
from confluir.runtime import tree

Section = bytes | np.ndarray  # an array here is one of bytes

_UNSAVED_FIELDS = ("adapter",)
_OPERATIONS = ("//", "%", "min", "max")


class Field(NamedTuple):
    kind: Any
    default: Any


def to_record(value: Any, kind: Any) -> tuple[dict[str, Any], list[Section]]:
    """The record, and the raw data that it refers to by number."""
    writer = _Writer()
    contents = writer.write(value, kind)
    return {"symbols": writer.symbols, "contents": contents}, writer.sections


def from_record(record: Any, kind: Any, sections: Sequence[np.ndarray]) -> Any:
    """Raises ValueError, TypeError or LookupError if the record is malformed."""
    return _Reader(record["symbols"], sections).read(record["contents"], kind)


@cache
def fields_of(kind: Any) -> dict[str, Field]:
    hints = typing.get_type_hints(kind)
    return {
        field.name: Field(
            hints[field.name], field.default_factory() if callable(field.default_factory) else field.default
        )
        for field in dataclasses.fields(kind)
        if field.name not in _UNSAVED_FIELDS
    }


@cache
def _parts(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    """The outermost type and its parameters. A size is known as `Formula`, and `X | None` as `None` of `X`."""
    origin, parameters = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin not in (types.UnionType, typing.Union):
        return origin, parameters
    if type(None) in parameters:
        return None, (reduce(lambda a, b: a | b, (item for item in parameters if item is not type(None))),)
    return (Formula, ()) if set(parameters) == {int, Formula} else (origin, parameters)


def _item_kinds(parameters: tuple[Any, ...], count: int) -> tuple[Any, ...]:
    return parameters[:1] * count if parameters[-1] is ... else parameters


class _Writer:
    def __init__(self) -> None:
        self.symbols: list[Any] = []
        self.sections: list[Section] = []
        self._numbers: dict[Symbol, int] = {}

    def write(self, value: Any, kind: Any) -> Any:
        origin, parameters = _parts(kind)
        if origin is None:
            return None if value is None else self.write(value, parameters[0])
        if origin in (str, int, bool):
            return origin(value)
        if origin is Literal:
            return value
        if origin is Any:
            return tree.encode(value)
        if origin is Formula:
            return self._size(value)
        if origin is Symbol:
            return self._atom(value)
        if origin is DType:
            return value.name
        if origin in (bytes, np.ndarray):
            self.sections.append(value if origin is bytes else value.reshape(-1).view(np.uint8))
            return len(self.sections) - 1
        if origin is tuple:
            return [self.write(*pair) for pair in zip(value, _item_kinds(parameters, len(value)), strict=True)]
        if origin is frozenset:
            return sorted(self.write(item, parameters[0]) for item in value)
        if origin is Mapping:
            return [[self.write(key, parameters[0]), self.write(item, parameters[1])] for key, item in value.items()]
        record = {}
        for name, field in fields_of(kind).items():
            item = getattr(value, name)
            if type(item) is not type(field.default) or item != field.default:
                record[name] = self.write(item, field.kind)
        return record

    def _size(self, size: Size) -> Any:
        if not isinstance(size, Formula):
            return int(size)
        return [[int(scale), *map(self._atom, factors)] for factors, scale in terms(size)]

    def _atom(self, atom: Atom) -> Any:
        if isinstance(atom, Operation):
            return [atom.name, self._size(atom.left), self._size(atom.right)]
        assert isinstance(atom, Symbol)
        if atom not in self._numbers:
            entry = [atom.name, int(atom.low), None if atom.high is None else self._size(atom.high)]
            self._numbers[atom] = len(self.symbols)
            self.symbols.append(entry)
        return self._numbers[atom]


class _Reader:
    def __init__(self, symbols: Any, sections: Sequence[np.ndarray]) -> None:
        self._sections = sections
        self._symbols: list[Symbol] = []
        for name, low, high in _checked(symbols, list):
            limit = None if high is None else self._size(high)
            self._symbols.append(Symbol(_checked(name, str), _checked(low, int), limit))

    def read(self, data: Any, kind: Any) -> Any:
        origin, parameters = _parts(kind)
        if origin is None:
            return None if data is None else self.read(data, parameters[0])
        if origin in (str, int, bool):
            return _checked(data, origin)
        if origin is Literal:
            return parameters[parameters.index(data)]
        if origin is Any:
            return tree.decode(data)
        if origin is Formula:
            return self._size(data)
        if origin is Symbol:
            return _numbered(self._symbols, data)
        if origin is DType:
            return dtypes.lookup(_checked(data, str))
        if origin in (bytes, np.ndarray):
            section = _numbered(self._sections, data)
            return section.tobytes() if origin is bytes else section
        if origin is tuple:
            kinds = _item_kinds(parameters, len(_checked(data, list)))
            return tuple(self.read(*pair) for pair in zip(data, kinds, strict=True))
        if origin is frozenset:
            return frozenset(self.read(item, parameters[0]) for item in _checked(data, list))
        if origin is Mapping:
            return {self.read(key, parameters[0]): self.read(item, parameters[1]) for key, item in _checked(data, list)}
        fields = fields_of(kind)
        if unknown := _checked(data, dict).keys() - fields.keys():
            raise ArtifactError(f"it was written by a newer Confluir: this one does not know {min(unknown)[:40]!r}")
        return kind(**{name: self.read(item, fields[name].kind) for name, item in data.items()})

    def _size(self, data: Any) -> Size:
        """Arithmetic puts the terms in whatever order is canonical today."""
        if type(data) is int:
            return data
        total: Size = 0
        for scale, *factors in _checked(data, list):
            term = _checked(scale, int)
            for factor in factors:
                term *= self._atom(factor).formula
            total += term
        return total

    def _atom(self, data: Any) -> Atom:
        if type(data) is int:
            return _numbered(self._symbols, data)
        name, left, right = _checked(data, list)
        return Operation(_OPERATIONS[_OPERATIONS.index(name)], self._size(left), self._size(right))


def _checked(data: Any, kind: type) -> Any:
    if type(data) is not kind or (isinstance(data, int) and data.bit_length() > 128):
        raise TypeError(f"expected {kind.__name__}, got {data!r:.40}")
    return data


def _numbered(items: Sequence[Any], number: Any) -> Any:
    if not 0 <= _checked(number, int) < len(items):
        raise IndexError(f"expected a number below {len(items)}, got {number}")
    return items[number]
