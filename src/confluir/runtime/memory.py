"""Page-aligned memory for code, prepared weights and arenas."""

import contextlib
import ctypes
import mmap
from collections.abc import Callable
from typing import Any

import numpy as np

from confluir.runtime.abi import CACHE_LINE

_HUGE_PAGE = 2 << 20
LARGE_RESULT = 2 * _HUGE_PAGE  # from which size it is sure to hold a whole one

_libc = ctypes.CDLL(None)


def prefer_huge_pages(address: int, size: int) -> None:
    """As NumPy does for its large arrays: faulting in small pages can take longer than computing what fills them."""
    skipped = -address % mmap.PAGESIZE
    _libc.madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(size - skipped), mmap.MADV_HUGEPAGE)


class Block:
    """Zeroed memory that is released when the last reference goes."""

    def __init__(self, size: int) -> None:
        self.size = size
        huge = size >= _HUGE_PAGE // 4
        try:
            # Private, or a forked child would share its parent's arenas.
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            self._pages: Any = mmap.mmap(-1, max(size, 1) + 2 * _HUGE_PAGE * huge, flags=flags)
        except (OSError, OverflowError) as error:
            raise MemoryError(f"cannot allocate {size:,} bytes") from error
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._pages))
        if huge:
            self.address += -self.address % _HUGE_PAGE
            with contextlib.suppress(OSError):  # the kernel may be built without huge pages
                self._pages.madvise(mmap.MADV_HUGEPAGE)

    @staticmethod
    def holding(data: np.ndarray) -> "Block":
        """For reading. Bytes that nobody can change, such as those of a mapped file, stay where they are."""
        if data.flags.writeable or data.ctypes.data % CACHE_LINE or not data.size:
            block = Block(data.size)
            ctypes.memmove(block.address, data.ctypes.data, data.size)
            return block
        block = Block.__new__(Block)
        block.size, block.address, block._pages = data.size, data.ctypes.data, data
        return block

    @property
    def contents(self) -> np.ndarray:
        """A read-only view, which keeps the memory alive."""
        pages = np.frombuffer(memoryview(self._pages).toreadonly(), np.uint8)
        return pages[self.address - pages.ctypes.data :][: self.size]


class ArenaPool:
    """Lends each running call a block of its own, and keeps it warm for the next call."""

    def __init__(self, allocate: Callable[[int], Block] = Block) -> None:
        self._allocate = allocate
        self._idle: list[Block] = []

    def take(self, size: int) -> Block:
        try:
            block = self._idle.pop()
        except IndexError:
            return self._allocate(size)
        return block if block.size >= size else self._allocate(max(size, block.size * 3 // 2))

    def give_back(self, block: Block) -> None:
        self._idle.append(block)
