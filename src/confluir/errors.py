"""The exceptions that Confluir raises."""

from collections.abc import Mapping
from importlib.util import find_spec


class Error(Exception):
    """The base of every Confluir exception."""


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
