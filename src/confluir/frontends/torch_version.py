"""The versions of torch that Confluir works with. It relies on torch's internals, which change between releases."""

from importlib import import_module

from confluir.errors import UnsupportedError

OLDEST, NEWEST = (2, 13), (2, 16)


def require_supported_torch() -> None:
    """For each way in, before it imports any of those internals."""
    require_supported_version(import_module("torch").__version__)


def require_supported_version(version: str) -> None:
    if not OLDEST <= tuple(map(int, version.split(".")[:2])) <= NEWEST:
        supported = "{}.{} to {}.{}".format(*OLDEST, *NEWEST)
        raise UnsupportedError(
            f"torch {version} is not supported: Confluir needs torch {supported}, which its `torch` extra installs"
        )
