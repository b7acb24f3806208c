"""Takes a trace's fake tensors out of the caches that are no module's, where the next eager call would find them."""

import functools
import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType, SimpleNamespace
from typing import Any

from torch._subclasses.fake_tensor import FakeTensor

from confluir.frontends.probing.reach import is_library, within_reach

_MISSING = object()


@contextmanager
def fakes_removed_afterwards(*roots: Any) -> Iterator[None]:
    """Leaves alone what has gained no fake tensor, since another thread may have changed it."""
    stores = {id(store): store for store in map(_store_of, within_reach(*roots))}
    with ExitStack() as cleanup:
        for store in stores.values():
            if isinstance(store, dict):
                cleanup.callback(_clean_dict, store, dict(store))
            elif isinstance(store, list):
                cleanup.callback(_clean_list, store, list(store))
            elif isinstance(store, functools._lru_cache_wrapper):
                cleanup.callback(_clean_function, store, store.cache_info().misses)
        yield


def _store_of(value: Any) -> Any:
    """Where code can leave something in `value`."""
    if isinstance(value, FunctionType):
        return None if is_library(value.__globals__.get("__name__")) else value.__globals__
    if isinstance(value, dict | list | functools._lru_cache_wrapper):
        return value
    is_users = type(value) is SimpleNamespace or not is_library(type(value).__module__)
    return getattr(value, "__dict__", None) if is_users else None


def _clean_dict(store: dict[Any, Any], before: dict[Any, Any]) -> None:
    for key, value in list(store.items()):
        if value is not before.get(key, _MISSING) and _holds_fakes(value):
            if key in before:
                store[key] = before[key]
            else:
                del store[key]


def _clean_list(store: list[Any], before: list[Any]) -> None:
    old = set(map(id, before))
    if any(id(value) not in old and _holds_fakes(value) for value in store):
        store[:] = before


def _clean_function(cached: Any, misses: int) -> None:
    """Only the collector can look into an `lru_cache`."""
    if cached.cache_info().misses != misses and _holds_fakes(gc.get_referents(cached)):
        cached.cache_clear()


def _holds_fakes(value: Any) -> bool:
    return any(isinstance(part, FakeTensor) for part in within_reach(value))
