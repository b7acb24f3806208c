"""The nesting of a program's arguments and results around their tensors."""

from __future__ import annotations

import enum
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from confluir.errors import InputError, UnsupportedError

Container: TypeAlias = tuple[Any, ...] | list[Any] | Mapping[Any, Any]


@dataclass(frozen=True)
class Adapter:
    """Converts between a class of the user's and a plain container. It is not saved with the program."""

    read: Callable[[Any], Container]
    build: Callable[[Any], Any]


@dataclass(frozen=True)
class Tree:
    kind: Literal["leaf", "constant", "tuple", "list", "dict"]
    keys: tuple[Any, ...] = ()
    children: tuple[Tree, ...] = ()
    value: Any = None
    adapter: Adapter | None = None

    def flatten(self, given: Any, name: str, leaves: list[Any]) -> None:
        """Append the leaves of `given`, which must be nested like this tree."""
        if self.kind == "leaf":
            leaves.append(given)
        elif self.kind == "constant":
            if not same_constant(self.value, given):
                raise InputError(f"input {name!r} was fixed as {self.value!r} at compile time, got {_brief(given)}")
        else:
            container = self._container(given, name)
            for key, child in zip(self.keys, self.children, strict=True):
                child.flatten(container[key], f"{name}[{key!r}]", leaves)

    def unflatten(self, leaves: Iterator[Any]) -> Any:
        if self.kind == "leaf":
            return next(leaves)
        if self.kind == "constant":
            return self.value
        items = [child.unflatten(leaves) for child in self.children]
        plain: Container = items if self.kind == "list" else tuple(items)
        if self.kind == "dict":
            plain = dict(zip(self.keys, items, strict=True))
        return self.adapter.build(plain) if self.adapter else plain

    def leaf_names(self, name: str) -> Iterator[str]:
        if self.kind == "leaf":
            yield name
        for key, child in zip(self.keys, self.children, strict=True):
            yield from child.leaf_names(f"{name}[{key!r}]")

    def to_json(self) -> dict[str, Any]:
        if self.kind == "constant":
            return {"kind": self.kind, "value": _plain(self.value)}
        keys = [_plain(key) for key in self.keys]
        return {"kind": self.kind, "keys": keys, "children": [child.to_json() for child in self.children]}

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> Tree:
        children = tuple(Tree.from_json(child) for child in data.get("children", ()))
        return Tree(data["kind"], tuple(data.get("keys", ())), children, data.get("value"))

    def _container(self, given: Any, name: str) -> Any:
        if not isinstance(given, tuple | list | Mapping):
            adapter = self.adapter or default_adapter(given)
            given = adapter.read(given) if adapter and hasattr(given, "__dict__") else given
        if self.kind == "dict":
            if not isinstance(given, Mapping) or set(given) != set(self.keys):
                came = f"keys {list(given)}" if isinstance(given, Mapping) else _brief(given)
                raise InputError(f"input {name!r}: expected a mapping with keys {list(self.keys)}, got {came}")
        elif not isinstance(given, Sequence) or len(given) != len(self.keys):
            came = f"{len(given)} items" if isinstance(given, Sequence) else _brief(given)
            raise InputError(f"input {name!r}: expected a {self.kind} of {len(self.keys)} items, got {came}")
        return given


LEAF = Tree("leaf")


def default_adapter(value: Any) -> Adapter | None:
    """How to take apart and rebuild a subclass of a container, or an object that is just its attributes."""
    cls = type(value)
    if cls in (tuple, list, dict) or callable(value) or isinstance(value, enum.Enum | types.ModuleType):
        return None
    if isinstance(value, tuple | list):
        return Adapter(lambda given: given, getattr(cls, "_make", cls))
    if isinstance(value, Mapping):
        return Adapter(lambda given: given, cls)
    if not hasattr(value, "__dict__") or cls.__new__ is not object.__new__:
        return None

    def build(attributes: dict[str, Any]) -> Any:
        rebuilt = object.__new__(cls)
        vars(rebuilt).update(attributes)
        return rebuilt

    return Adapter(vars, build)


def describe(
    value: Any,
    is_leaf: Callable[[Any], bool],
    adapter_of: Callable[[Any], Adapter | None] = default_adapter,
    parents: tuple[int, ...] = (),
) -> Tree:
    if is_leaf(value):
        return LEAF
    if id(value) in parents:
        raise UnsupportedError(f"an argument or result of type {type(value).__name__} contains itself")
    adapter = adapter_of(value)
    plain = adapter.read(value) if adapter else value
    if not isinstance(plain, tuple | list | Mapping):
        return Tree("constant", value=value)
    keys = tuple(plain) if isinstance(plain, Mapping) else tuple(range(len(plain)))
    children = tuple(describe(plain[key], is_leaf, adapter_of, (*parents, id(value))) for key in keys)
    kind: Any = "dict" if isinstance(plain, Mapping) else "list" if isinstance(plain, list) else "tuple"
    return Tree(kind, keys, children, adapter=adapter)


def is_plain(value: Any) -> bool:
    return value is None or isinstance(value, bool | int | float | str)


def same_constant(expected: Any, given: Any) -> bool:
    if is_plain(expected):
        # Comparing spellings tells 1 from 1.0 and 0.0 from -0.0, and lets NaN equal itself.
        return repr(expected) == repr(given if is_plain(given) else _plain(given))
    return expected is given or (type(expected) is type(given) and bool(expected == given))


def _plain(value: Any) -> Any:
    return value if is_plain(value) else str(value)


def _brief(value: Any) -> str:
    return repr(value) if is_plain(value) else f"a {type(value).__name__}"
