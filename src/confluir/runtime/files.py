"""Writes a file so that nobody ever sees a part of it."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from confluir.errors import InputError

DRAFT_SUFFIX = ".draft"


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool) -> Iterator[BinaryIO]:
    """A draft that takes the place of `path` once it is whole. If `durable`, that holds across a power cut too."""
    draft = path.with_name(f".{path.name[:40]}.{os.urandom(8).hex()}{DRAFT_SUFFIX}")
    try:
        with open(draft, "xb") as file:
            with contextlib.suppress(OSError):
                os.fchmod(file.fileno(), stat.S_IMODE(path.stat().st_mode))
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


@contextlib.contextmanager
def saving(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """`replacing`, for a path that the user gave."""
    target = Path(os.path.realpath(checked_path(path)))
    try:
        if not target.parent.is_dir():
            raise InputError(f"cannot write {path}: there is no such folder")
        if target.exists() and not target.is_file():
            raise InputError(f"cannot write {path}: it is {'a folder' if target.is_dir() else 'not a regular file'}")
        with replacing(target, durable=True) as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


def checked_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path: expected a string or a Path, got {type(path).__name__}")
    return Path(path)
