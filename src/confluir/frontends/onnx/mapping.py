"""Maps a part of a file into memory. Python's own mappings each keep a descriptor open, and a process has few."""

import ctypes
import mmap
import os
import weakref
from ctypes import c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes, _libc.mmap.restype = [c_void_p, c_size_t, c_int, c_int, c_int, c_int64], c_void_p
_libc.munmap.argtypes = [c_void_p, c_size_t]
_MAP_FAILED = c_void_p(-1).value


class _Mapping:
    """Read-only pages, which last as long as any array over them."""

    def __init__(self, descriptor: int, offset: int, size: int) -> None:
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, offset)
        if address == _MAP_FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, _libc.munmap, address, size).atexit = False  # other threads may still be reading
        self.__array_interface__ = {"version": 3, "data": (address, True), "shape": (size,), "typestr": "|u1"}


def mapped(path: Path, offset: int, size: int) -> np.ndarray:
    skipped = offset % mmap.PAGESIZE
    with path.open("rb") as file:
        return np.asarray(_Mapping(file.fileno(), offset - skipped, skipped + size))[skipped:]
