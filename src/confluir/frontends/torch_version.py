"""The versions of torch that Confluir works with. It relies on torch's internals, which change between releases."""

from confluir.errors import UnsupportedError

OLDEST, NEWEST = (2, 13), (2, 16)


def require_supported_torch() -> None:
    """For each way in, before it imports any of those internals."""
    import torch

    if not OLDEST <= tuple(map(int, torch.__version__.split(".")[:2])) <= NEWEST:
        supported = "{}.{} to {}.{}".format(*OLDEST, *NEWEST)
        raise UnsupportedError(
            f"torch {torch.__version__} is not supported: Confluir needs torch {supported},"
            " which its `torch` extra installs"
        )
