"""The nesting of a program's arguments and results around their tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from confluir.errors import InputError, UnsupportedError
from confluir.runtime.adapters import Adapter, Container, default_adapter
from confluir.runtime.limits import MAX_NESTING

# The name of an argument, then the keys that lead to a part of it.
Path: TypeAlias = tuple[Any, ...]


@dataclass(frozen=True)
class Tree:
    """A "reference" stands for the caller's own object, at the path `value`.

    A leaf with a `value` is a NumPy array of that type of `ml_dtypes`, whose bytes the program sees as uint8.
    """

    kind: Literal["leaf", "constant", "reference", "tuple", "list", "dict"]
    keys: tuple[Any, ...] = ()
    children: tuple[Tree, ...] = ()
    value: Any = None
    adapter: Adapter | None = None

    def flatten(self, given: Any, name: str, leaves: list[Any]) -> None:
        """Append the leaves of `given`, which must be nested like this tree."""
        if self.kind == "leaf":
            leaves.append(as_bytes(given, self.value, name) if self.value else given)
        elif self.kind == "constant":
            if not same_constant(self.value, given):
                raise InputError(f"input {name!r} was fixed as {self.value!r} at compile time, got {_brief(given)}")
        elif self.kind != "reference":
            container = self._container(given, name)
            for key, child in zip(self.keys, self.children, strict=True):
                child.flatten(container[key], f"{name}[{key!r}]", leaves)

    def unflatten(self, leaves: Iterator[Any], parts: Mapping[Path, Any] | None = None) -> Any:
        if self.kind == "leaf":
            return np.asarray(next(leaves)).view(_small_type(self.value)) if self.value else next(leaves)
        if self.kind == "constant":
            return self.value
        if self.kind == "reference":
            return (parts or {})[self.value]
        items = [child.unflatten(leaves, parts) for child in self.children]
        plain: Container = items if self.kind == "list" else tuple(items)
        if self.kind == "dict":
            plain = dict(zip(self.keys, items, strict=True))
        return self.adapter.build(plain) if self.adapter else plain

    def parts(self, given: Any, path: Path) -> Iterator[tuple[Path, Any]]:
        """`given` and everything in it, outermost first."""
        yield path, given
        container = self._container(given, path[0]) if self.keys else {}
        for key, child in zip(self.keys, self.children, strict=True):
            yield from child.parts(container[key], (*path, key))

    def leaf_names(self, name: str) -> Iterator[str]:
        if self.kind == "leaf":
            yield name
        for key, child in zip(self.keys, self.children, strict=True):
            yield from child.leaf_names(f"{name}[{key!r}]")

    def to_json(self) -> dict[str, Any]:
        if self.kind == "leaf" and not self.value:
            return {"kind": self.kind}
        if self.kind in ("leaf", "constant", "reference"):
            return {"kind": self.kind, "value": encode(self.value)}
        children = [child.to_json() for child in self.children]
        return {"kind": self.kind, "keys": encode(self.keys), "children": children}

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> Tree:
        children = tuple(Tree.from_json(child) for child in data.get("children", ()))
        return Tree(data["kind"], decode(data.get("keys", [])), children, decode(data.get("value")))

    def _container(self, given: Any, name: str) -> Any:
        if not isinstance(given, tuple | list | Mapping) and (adapter := self.adapter or default_adapter(given)):
            try:
                given = adapter.read(given)
            except (AttributeError, TypeError):  # the adapter is that of another class
                raise InputError(f"input {name!r}: expected the class of the example, got {_brief(given)}") from None
        if self.kind == "dict":
            if not isinstance(given, Mapping) or set(given) != set(self.keys):
                came = f"keys {list(given)}" if isinstance(given, Mapping) else _brief(given)
                raise InputError(f"input {name!r}: expected a mapping with keys {list(self.keys)}, got {came}")
        elif not isinstance(given, Sequence) or len(given) != len(self.keys):
            came = f"{len(given)} items" if isinstance(given, Sequence) else _brief(given)
            raise InputError(f"input {name!r}: expected a {self.kind} of {len(self.keys)} items, got {came}")
        return given


LEAF = Tree("leaf")


def describe(
    value: Any,
    end_of: Callable[[Any], Tree | None],
    adapter_of: Callable[[Any], Adapter | None] = default_adapter,
    parents: tuple[int, ...] = (),
) -> Tree:
    """`end_of` gives the tree for a value that is not to be looked into, such as a tensor."""
    if (end := end_of(value)) is not None:
        return end
    if id(value) in parents:
        raise UnsupportedError(f"an argument or result of type {type(value).__name__} contains itself")
    adapter = adapter_of(value)
    plain = adapter.read(value) if adapter else value
    if not isinstance(plain, tuple | list | Mapping):
        return Tree("constant", value=value)
    if len(parents) == MAX_NESTING:
        raise UnsupportedError(f"an argument or result is nested deeper than the limit of {MAX_NESTING} containers")
    keys = tuple(plain) if isinstance(plain, Mapping) else tuple(range(len(plain)))
    children = tuple(describe(plain[key], end_of, adapter_of, (*parents, id(value))) for key in keys)
    kind: Any = "dict" if isinstance(plain, Mapping) else "list" if isinstance(plain, list) else "tuple"
    return Tree(kind, keys, children, adapter=adapter)


def as_bytes(given: Any, dtype: str, name: str) -> np.ndarray:
    if not isinstance(given, np.ndarray | np.generic) or given.dtype.name != dtype:
        came = given.dtype if isinstance(given, np.ndarray) else _brief(given)
        raise InputError(f"input {name!r}: expected a NumPy array of {dtype}, got {came}")
    return np.asarray(given).view(np.uint8)


def _small_type(name: str) -> np.dtype[Any]:
    import ml_dtypes  # slow to import, and rarely needed

    return np.dtype(getattr(ml_dtypes, name))


def is_plain(value: Any) -> bool:
    return value is None or type(value) in (bool, int, float, str)


def same_constant(expected: Any, given: Any) -> bool:
    if is_plain(expected) or isinstance(expected, np.generic):
        # Comparing spellings tells 1 from 1.0 and 0.0 from -0.0, and lets NaN equal itself.
        return repr(encode(expected)) == repr(encode(given))
    return expected is given or (type(expected) is type(given) and bool(expected == given))


def encode(value: Any) -> Any:
    """A constant or key as JSON can hold it; any other object is known by its spelling."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, tuple):
        return [encode(item) for item in value]
    if isinstance(value, complex):
        return {"real": value.real, "imag": value.imag}
    return value if is_plain(value) else str(value)


def decode(value: Any) -> Any:
    if isinstance(value, dict):
        return complex(**value)
    return tuple(map(decode, value)) if isinstance(value, list) else value


def _brief(value: Any) -> str:
    return repr(value) if is_plain(value) or isinstance(value, np.generic) else f"a {type(value).__name__}"
