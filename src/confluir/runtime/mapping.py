"""Maps a part of a file into memory. Python's own mappings each keep a descriptor open, and a process has few."""

import ctypes
import mmap
import os
import weakref
from ctypes import c_int, c_int64, c_size_t, c_void_p

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes, _libc.mmap.restype = [c_void_p, c_size_t, c_int, c_int, c_int, c_int64], c_void_p
_libc.munmap.argtypes = [c_void_p, c_size_t]
_MAP_FAILED = c_void_p(-1).value


class MappedBytes:
    """Read-only pages for `np.asarray`, which last as long as any array over them."""

    def __init__(self, descriptor: int, offset: int, size: int) -> None:
        skipped = offset % mmap.PAGESIZE
        # Before Linux 6.7 only a private mapping of a sealed file is allowed. It shares the pages all the same.
        address = _libc.mmap(None, skipped + size, mmap.PROT_READ, mmap.MAP_PRIVATE, descriptor, offset - skipped)
        if address == _MAP_FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, _libc.munmap, address, skipped + size).atexit = False  # threads may still be reading
        self.__array_interface__ = {"version": 3, "data": (address + skipped, True), "shape": (size,), "typestr": "|u1"}
