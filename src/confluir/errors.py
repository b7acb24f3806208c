"""The exceptions that Confluir raises."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any


class Error(Exception):
    """The base of every Confluir exception."""

    def __init_subclass__(cls) -> None:
        """Other modules refine these classes for their own ends. Users see the name of the public class."""
        if cls.__module__.startswith("confluir.") and cls.__module__ != __name__:
            public = next(base for base in cls.__mro__ if base.__module__ == __name__)
            cls.__module__, cls.__name__, cls.__qualname__ = __name__, public.__name__, public.__name__
            cls.__reduce__ = _as_public  # type: ignore[method-assign, assignment]


def _as_public(error: Error) -> tuple[Any, ...]:
    """Pickle finds a class by its name."""
    return globals()[type(error).__name__], (str(error),), vars(error)


class UnsupportedError(Error):
    """The program is valid, but uses something that Confluir cannot compile."""

    nodes: Mapping[str, str] = {}  # the reason for each place in the source that stands in the way


class CompileError(Error):
    """Capturing or compiling failed."""


class InputError(Error):
    """An argument is not what the callee accepts."""


class ArtifactError(Error):
    """Compiled code cannot be loaded."""


class ExecutionError(Error):
    """A vendor's library failed while a program ran."""


def require_extra(extra: str, *packages: str) -> None:
    """For the plug-in that is named after its extra, before it imports anything."""
    if missing := " and ".join(name for name in packages if find_spec(name) is None):
        raise ModuleNotFoundError(f"confluir.{extra} needs {missing}; install Confluir's `{extra}` extra")
