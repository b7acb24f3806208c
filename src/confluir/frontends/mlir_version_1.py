"""Reads the `confluir.signature` attribute of format version 1, which spelled sizes as text."""

from collections.abc import Mapping
from typing import Any

from confluir import dtypes
from confluir.formula import Symbol, parse
from confluir.runtime.signature import Guard, Signature, Spec
from confluir.runtime.tree import Tree, decode


def read_signature(data: Mapping[str, Any]) -> Signature:
    names = {name: Symbol(name, low, high).formula for name, low, high in data["symbols"]}

    def spec(name: str, dtype: str, shape: list[str], number: str | None) -> Spec:
        sizes = tuple(parse(size, names) for size in shape)
        return Spec(name, dtypes.lookup(dtype), sizes, None if number is None else parse(number, names))

    return Signature(
        positional=tuple(data["positional"]),
        arguments={name: _tree(tree) for name, tree in data["arguments"].items()},
        inputs=tuple(spec(*item) for item in data["inputs"]),
        results=_tree(data["results"]),
        defaults=data["defaults"],
        state=tuple(spec(*item) for item in data["state"]),
        updates=tuple(data["updates"]),
        numbers=tuple(data["numbers"]),
        unsigned_results=tuple(data["unsigned_results"]),
        complex_results=tuple(data.get("complex_results", ())),
        guards=tuple(Guard(parse(condition, names), message) for condition, message in data["guards"]),
        framework=data["framework"],
        edits=tuple((decode(path), _tree(tree)) for path, tree in data["edits"]),
    )


def _tree(data: Mapping[str, Any]) -> Tree:
    children = tuple(map(_tree, data.get("children", ())))
    return Tree(data["kind"], decode(data.get("keys", [])), children, decode(data.get("value")))
