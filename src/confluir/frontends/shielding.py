"""Hides from other threads what a capture does to the user's modules, and undoes it afterwards.

A trace puts placeholders in the place of a module's weights, and the source may assign more of them. Tracing a copy
would not do, since hooks, closures and globals go on naming the module itself. So the module gets a scratch namespace
for the capture, and other threads are led to its real one.
"""

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import MethodType
from typing import Any, Self
from unittest.mock import patch

_TABLES = ("_parameters", "_buffers", "_modules")
_COPYABLE = (list, dict, set, OrderedDict, defaultdict)
_MISSING = object()


class Shield(ExitStack):
    """Covers the instances of `base` that are added to it. Only one thread at a time may hold one for a `base`."""

    def __init__(self, base: type) -> None:
        super().__init__()
        self._base, self._thread = base, threading.get_ident()
        self._namespaces: dict[int, dict[str, Any]] = {}  # the real one, by the id of its module
        self._copies: dict[int, Any] = {}  # what other threads get, by the id of a container

    def __enter__(self) -> Self:
        for name, access in [("__getattribute__", _read), ("__setattr__", _write), ("__delattr__", _write)]:
            method = _Method(partial(access, self, getattr(self._base, name)))
            self.enter_context(patch.object(self._base, name, method))
        return self

    def add(self, module: Any) -> None:
        if id(module) in self._namespaces:
            return
        real = vars(module)
        scratch = real.copy()
        for name, value in scratch.items():
            if name in _TABLES and isinstance(value, dict):
                scratch[name] = value.copy()
            elif isinstance(value, list | dict | set) and id(value) not in self._copies:
                # The capture keeps the container itself, since a hook may have it by another name.
                self._copies[id(value)] = _copy(value)
                self.callback(_refill, value, self._copies[id(value)])
        self._namespaces[id(module)] = real
        self.callback(object.__setattr__, module, "__dict__", real)
        object.__setattr__(module, "__dict__", scratch)


class _Method:
    """Dynamo, which traces the bodies of `torch.cond`, would follow a `__getattribute__` that is a plain function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __get__(self, module: Any, _: type) -> Callable[..., Any]:
        return self._function if module is None else MethodType(self._function, module)


def _read(shield: Shield, usual: Callable[..., Any], module: Any, name: str) -> Any:
    """For another thread, Python's own lookup, but in the real namespace."""
    if threading.get_ident() == shield._thread or id(module) not in shield._namespaces:
        return usual(module, name)
    namespace, member = shield._namespaces[id(module)], _class_member(module, name)
    if name == "__dict__":
        return namespace
    value = _MISSING if hasattr(member, "__set__") else namespace.get(name, _MISSING)
    if value is not _MISSING:
        return shield._copies.get(id(value), value) if type(value) in _COPYABLE else value
    if member is _MISSING:
        raise AttributeError(name)
    return type(member).__get__(member, module, type(module)) if hasattr(type(member), "__get__") else member


def _write(shield: Shield, usual: Callable[..., Any], module: Any, name: str, *value: Any) -> None:
    is_led_away = threading.get_ident() != shield._thread and id(module) in shield._namespaces
    if is_led_away and not hasattr(_class_member(module, name), "__set__"):
        namespace, module = shield._namespaces[id(module)], object.__new__(shield._base)
        object.__setattr__(module, "__dict__", namespace)
    usual(module, name, *value)


def _class_member(module: Any, name: str) -> Any:
    return next((vars(cls)[name] for cls in type(module).__mro__ if name in vars(cls)), _MISSING)


def _copy(container: Any) -> Any:
    if type(container) in _COPYABLE:
        return container.copy()
    return next(kind(container) for kind in (list, dict, set) if isinstance(container, kind))


def _refill(container: Any, copy: Any) -> None:
    if _identities(container) != _identities(copy):
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(copy)


def _identities(container: Any) -> list[int]:
    return list(map(id, [*container, *container.values()] if isinstance(container, dict) else container))
