"""Keeps a command from writing its output over anything that it reads."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any

from confluir.runtime.files import AnyPath, checked_destination

_opened: ContextVar[list[str] | None] = ContextVar("opened", default=None)


@contextlib.contextmanager
def sparing_inputs(outputs: Iterable[AnyPath | None], inputs: Sequence[AnyPath]) -> Iterator[None]:
    """Refuses an output that is one of `inputs`, or that the block reads or imports, as a factory does its weights."""
    existing = [path for path in outputs if path is not None and checked_destination(path).exists()]
    if existing:
        _listen_for_opens()
    token = _opened.set(opened := list[str]())
    try:
        yield
    finally:
        _opened.reset(token)
    for path in existing:
        checked_destination(path, [*inputs, *opened, *_imported_files()])


@cache  # a hook cannot be removed
def _listen_for_opens() -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and (opened := _opened.get()) is not None:
            path, _, flags = arguments
            if not isinstance(path, int) and not flags & os.O_WRONLY:
                opened.append(os.path.abspath(os.fsdecode(path)))

    sys.addaudithook(hook)


def _imported_files() -> list[str]:
    """Importing a module may open its cached bytecode alone."""
    paths = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return [path for path in paths if isinstance(path, str)]
