"""The modules that a trace touches: the names of their tensors, and the attributes that it assigns."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from confluir.frontends.shielding import Shield
from confluir.pi.core.storage import Storage
from confluir.pi.core.tensor import Tensor
from confluir.pi.nn.module import Module


class Assignment(NamedTuple):
    name: str
    old: Any
    new: Any
    undo: Callable[[], None]


class ModuleWatch:
    """Puts each module behind the shield before the source can change it."""

    def __init__(self, source: Callable[..., Any], first_serial: int, shield: Shield) -> None:
        self.names: dict[Storage, str] = {}
        self.holders: Counter[Storage] = Counter()  # how many attributes show each
        self._first_serial, self._shield = first_serial, shield
        self._saved: dict[int, tuple[str, list[tuple[Any, Any]]]] = {}
        for name, owner in _owners(source):
            self.add(owner, name)

    def add(self, root: Any, name: str | None = None) -> None:
        if isinstance(root, Tensor):
            self.names.setdefault(root._storage, name or "")
        if not isinstance(root, Module) or id(root) in self._saved or root._serial > self._first_serial:
            return
        for path, module in root.named_modules(prefix=type(root).__name__.lower() if name is None else name):
            if id(module) not in self._saved:
                self._save(module, f"{path}." if path else "")

    def _save(self, module: Module, prefix: str) -> None:
        self._shield.add(module)
        containers = [vars(module), *(item for item in vars(module).values() if type(item) in (dict, list))]
        self._saved[id(module)] = prefix, [(container, container.copy()) for container in containers]
        for key, tensor in (item for container in containers for item in _items(container)):
            if isinstance(tensor, Tensor):
                self.names.setdefault(tensor._storage, f"{prefix}{key}")
                self.holders[tensor._storage] += 1

    def assignments(self) -> list[Assignment]:
        found = []
        for prefix, containers in self._saved.values():
            for container, saved in containers:
                before = dict(_items(saved))
                changed = [(key, new) for key, new in _items(container) if new is not before.get(key)]
                for key, new in changed:
                    found.append(
                        Assignment(f"{prefix}{key}", before.get(key), new, partial(_undo, container, saved, key))
                    )
        return found


def _undo(container: Any, saved: Any, key: Any) -> None:
    if key in dict(_items(saved)):
        container[key] = saved[key]
    elif isinstance(container, dict):
        del container[key]


def _items(container: Any) -> Iterator[tuple[Any, Any]]:
    return iter(container.items()) if isinstance(container, dict) else enumerate(container)


def _owners(source: Any) -> Iterator[tuple[str, Any]]:
    """What the source can see, under the names that it has there."""
    if isinstance(source, partial):
        yield from _owners(source.func)
        yield from [*(("model", argument) for argument in source.args), *source.keywords.items()]
    elif inspect.ismethod(source) or isinstance(source, Module):
        yield "", getattr(source, "__self__", source) if inspect.ismethod(source) else source
    elif inspect.isfunction(source):
        try:
            variables = inspect.getclosurevars(source)
        except ValueError:  # a variable of the enclosing function has no value yet
            return
        yield from {**variables.globals, **variables.nonlocals}.items()
