"""Makes torch's symbolic numbers pass for Python's in the source that is traced."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch

from confluir.frontends.plain_numbers import is_asked_by_user

_PLAIN_CLASSES: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


@contextlib.contextmanager
def symbols_as_numbers() -> Iterator[None]:
    thread = threading.get_ident()

    # Python lets no `__class__` property be added to a class that exists.
    def get_attribute(number: Any, name: str) -> Any:
        if name == "__class__" and threading.get_ident() == thread and is_asked_by_user(sys._getframe(1)):
            return _PLAIN_CLASSES.get(type(number), type(number))
        return object.__getattribute__(number, name)

    with contextlib.ExitStack() as stack:
        for symbolic in _PLAIN_CLASSES:
            stack.enter_context(patch.object(symbolic, "__getattribute__", get_attribute))
        yield
