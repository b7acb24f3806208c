"""The user's own objects and code that a source can get at. It tells which further runs are worth their time."""

import contextlib
import functools
import inspect
import sys
import types
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from confluir.runtime.tree import is_plain

_LIBRARIES = frozenset(("torch", "torch_mlir", "confluir", *sys.stdlib_module_names))
_MAX_OBJECTS = 5000


def within_reach(*roots: Any) -> Iterator[Any]:
    """Nearest first, and only so many."""
    pending, seen = list(roots), set(map(id, roots))
    for value in pending:
        yield value
        if len(pending) < _MAX_OBJECTS:
            found = [item for item in _neighbours(value) if is_plain(item) or id(item) not in seen]
            pending += found
            seen.update(map(id, found))


def python_state(values: Iterable[Any]) -> list[Any]:
    """A sketch of these, which changes when a number or a flag does, or a container grows."""
    return [
        repr(value) if is_plain(value) else len(value) if isinstance(value, list | dict | set | deque) else None
        for value in values
    ]


def is_code_with(value: Any, names: Collection[str]) -> bool:
    return isinstance(value, types.CodeType) and any(name in names for name in value.co_names)


def is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _neighbours(value: Any) -> list[Any]:
    if isinstance(value, types.FunctionType):
        with contextlib.suppress(ValueError):  # a variable of the closure is not yet assigned
            variables = inspect.getclosurevars(value)
            own = [] if is_library(value.__globals__.get("__name__")) else [value.__code__, *variables.globals.values()]
            return [*own, value.__defaults__, *variables.nonlocals.values()]
    if isinstance(value, types.CodeType):
        return list(value.co_consts)
    if isinstance(value, types.MethodType | types.BuiltinMethodType):
        return [getattr(value, "__func__", None), value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if type(value) in (tuple, list) or isinstance(value, dict):
        return list(value.values() if isinstance(value, dict) else value)[:_MAX_OBJECTS]
    if isinstance(value, types.ModuleType) or not hasattr(value, "__dict__"):
        return []
    if isinstance(value, type):
        return [] if is_library(value.__module__) else [*vars(value).values(), *value.__bases__]
    is_machinery = is_library(type(value).__module__) and not (callable(value) or type(value) is types.SimpleNamespace)
    return [] if is_machinery else [*vars(value).values(), type(value)]
