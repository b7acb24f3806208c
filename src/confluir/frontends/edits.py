"""Finds the changes that a call makes to the containers it is given, as a model does to its cache."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from confluir.frontends.call import ExampleCall
from confluir.runtime.tree import Parts, Path, Tree, is_plain


@dataclass(frozen=True)
class Outputs:
    """All that a call hands back: its result, and the new contents of containers among its arguments."""

    results: Tree
    edits: tuple[tuple[Path, Tree], ...]
    leaves: tuple[Any, ...]


class ArgumentWatch:
    """Made before the call."""

    def __init__(self, call: ExampleCall, arguments: Mapping[str, Any]) -> None:
        self._nesting, self._parts = call.nesting, Parts(call.trees, arguments)
        self._contents = {path: self._contents_of(part) for path, part in self._parts.items()}

    def outputs(self, result: Any) -> Outputs:
        edited = [
            path for path, part in self._parts.items() if not _identical(self._contents_of(part), self._contents[path])
        ]
        paths = {id(part): path for path, part in self._parts.items() if not is_plain(part)}
        # A result is the caller's own container only where that has changed; all else is a fresh copy.
        changed = {key: path for key, path in paths.items() if any(edit[: len(path)] == path for edit in edited)}

        leaves: list[Any] = []
        results = self._nesting.describe(result, changed)
        results.flatten(result, "result", leaves)
        edits = []
        for path in edited:
            container = self._parts[path]
            contents = self._nesting.describe(container, {key: other for key, other in paths.items() if other != path})
            contents.flatten(container, path[0], leaves)
            edits.append((path, replace(contents, adapter=None) if isinstance(container, Mapping) else contents))
        return Outputs(results, tuple(edits), tuple(leaves))

    def _contents_of(self, part: Any) -> list[tuple[Any, Any]]:
        adapter = self._nesting.adapter_of(part)
        plain = adapter.read(part) if adapter else part
        if isinstance(plain, Mapping):
            return list(plain.items())
        if isinstance(plain, set):
            return [(member, None) for member in sorted(plain, key=repr)]
        return list(enumerate(plain)) if isinstance(plain, list) and not isinstance(part, tuple) else []


def _identical(first: list[tuple[Any, Any]], second: list[tuple[Any, Any]]) -> bool:
    return [(key, id(item)) for key, item in first] == [(key, id(item)) for key, item in second]
