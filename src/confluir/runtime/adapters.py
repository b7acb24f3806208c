"""How the user's own classes are taken apart into plain containers, and put together again."""

import dataclasses
import enum
import types
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence
from functools import partial
from typing import Any, TypeAlias

Container: TypeAlias = tuple[Any, ...] | list[Any] | Mapping[Any, Any]


@dataclasses.dataclass(frozen=True)
class Adapter:
    """Converts between a class of the user's and a plain container. It is pickled with a program, but not saved."""

    read: Callable[[Any], Container]
    build: Callable[[Any], Any]


def default_adapter(value: Any) -> Adapter | None:
    """For a subclass of a container, or an object that is just its attributes."""
    cls: Any = type(value)
    if cls in (tuple, list, dict) or callable(value) or isinstance(value, enum.Enum | types.ModuleType):
        return None
    if isinstance(value, tuple | list):
        return Adapter(as_it_is, getattr(cls, "_make", cls))
    if isinstance(value, Mapping):
        return Adapter(as_it_is, partial(cls, value.default_factory) if isinstance(value, defaultdict) else cls)
    if isinstance(value, deque | bytearray):
        return Adapter(list, partial(cls, maxlen=value.maxlen) if isinstance(value, deque) else cls)
    is_python_object = hasattr(value, "__dict__") and cls.__new__ is object.__new__
    if not (is_python_object or dataclasses.is_dataclass(value) or cls is types.SimpleNamespace):
        return None
    return Adapter(_attributes, partial(_with_attributes, cls))


def as_it_is(container: Any) -> Container:
    return container


def overwrite(target: Any, source: Any) -> None:
    """Give the container `target` the contents of `source`, in place."""
    if isinstance(target, set):
        target.clear()
        target.update(source)
    elif isinstance(target, MutableSequence) and not isinstance(source, Mapping):
        target.clear()
        target.extend(source)
    elif isinstance(target, MutableMapping):
        kept = [key for key in target if key in source]
        is_reordered = kept != list(source)[: len(kept)]
        for key in [key for key in target if is_reordered or key not in source]:
            del target[key]
        for key, item in source.items():
            target[key] = item
    else:
        attributes = source if isinstance(source, Mapping) else _attributes(source)
        getattr(target, "__dict__", {}).clear()
        _set_attributes(target, attributes)


def _attributes(value: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(value) and not hasattr(value, "__dict__"):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return vars(value)


def _with_attributes(cls: Any, attributes: Mapping[str, Any]) -> Any:
    rebuilt = cls.__new__(cls)
    _set_attributes(rebuilt, attributes)
    return rebuilt


def _set_attributes(target: Any, attributes: Mapping[str, Any]) -> None:
    """Bypasses `__setattr__`, which a frozen dataclass forbids."""
    if hasattr(target, "__dict__"):
        vars(target).update(attributes)
        return
    for name, item in attributes.items():
        object.__setattr__(target, name, item)
