"""Recognizes a module or a function among the constant arguments in another process, where it has a new identity."""

import contextlib
import hashlib
import types
import weakref
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

_MAX_DEPTH = 64

# Reading all of a module's weights is too slow to do on every call.
_known: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def digest_of(value: Any) -> str:
    """Equal for objects of the same class with equal contents: weights, attributes, code and closures."""
    digest = hashlib.sha256()
    for chunk in _chunks(value, {}, _MAX_DEPTH):
        digest.update(chunk.encode(errors="backslashreplace") + b"\0" if isinstance(chunk, str) else chunk.data)
    return digest.hexdigest()


def has_digest(value: Any, digest: str) -> bool:
    """An object that matched once goes on matching, as the example does when it is changed after the compile."""
    with contextlib.suppress(TypeError):  # it cannot be hashed, or has no weak references
        if _known.get(value) == digest:
            return True
    if digest_of(value) != digest:
        return False
    with contextlib.suppress(TypeError):
        _known[value] = digest
    return True


def _chunks(value: Any, seen: dict[int, tuple[int, Any]], depth: int) -> Iterator[str | np.ndarray]:
    yield type(value).__qualname__
    if isinstance(value, type | types.ModuleType):
        yield getattr(value, "__qualname__", value.__name__)
    elif (data := _data_of(value)) is not None:
        yield f"{value.dtype}{list(value.shape)}"
        yield data
    elif (contents := _contents_of(value)) is None:
        yield repr(value)
    elif id(value) in seen:
        yield str(seen[id(value)][0])
    elif depth:
        # Whether two equal tuples are one object is up to Python.
        if not isinstance(value, tuple | frozenset | types.CodeType):
            seen[id(value)] = len(seen), value
        yield str(len(contents))
        for item in contents:
            yield from _chunks(item, seen, depth - 1)


def _data_of(value: Any) -> np.ndarray | None:
    """The bytes of an array, or of a dense tensor of torch's or pi's."""
    if not hasattr(type(value), "__array__"):
        return None
    try:
        if hasattr(value, "untyped_storage"):  # NumPy lacks some of torch's dtypes
            dense = value.detach().resolve_conj().resolve_neg().contiguous()
            value = dense.view(-1).view(dense.new_empty(0).byte().dtype)
        return np.ascontiguousarray(value).reshape(-1).view(np.uint8) if hasattr(value, "dtype") else None
    except (RuntimeError, TypeError):  # it is sparse, has no data, or holds objects
        return None


def _contents_of(value: Any) -> list[Any] | None:
    """None for a value that its spelling describes."""
    if isinstance(value, Mapping):
        return [part for pair in value.items() for part in pair]
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, types.FunctionType):
        return [value.__code__, value.__defaults__, value.__kwdefaults__, value.__closure__, _globals_of(value)]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, types.CellType):
        with contextlib.suppress(ValueError):  # the variable is not yet assigned
            return [value.cell_contents]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.BuiltinFunctionType):
        return [value.__module__, value.__qualname__, value.__self__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    return [vars(value)] if hasattr(value, "__dict__") else None


def _globals_of(function: types.FunctionType) -> list[Any]:
    """The values among them. Following the functions too would take in whole libraries."""
    used = [function.__globals__[name] for name in function.__code__.co_names if name in function.__globals__]
    return [value.__qualname__ if isinstance(value, types.FunctionType) else value for value in used]
