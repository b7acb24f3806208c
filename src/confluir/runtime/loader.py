"""Maps the ELF objects that LLVM wrote into executable memory, with no linker and no LLVM."""

import contextlib
import ctypes
import mmap
import os
import struct
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from confluir.errors import ArtifactError
from confluir.runtime.memory import Block

_SYMBOL_TABLE, _RELOCATIONS, _ZERO_FILLED = 2, 4, 8
_ALLOCATED = 2
_ABSOLUTE_64 = 1  # the only relocation of the large code model
_ABSOLUTE_SECTION = 0xFFF1
_MAX_UNSTORED_BYTES = 1 << 30  # of padding and zeros

libc = ctypes.CDLL(None, use_errno=True)


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class Image:
    """Loaded code, with a table of the named functions. Generated code has no writable globals."""

    def __init__(self, objects: Sequence[bytes], functions: Sequence[str]) -> None:
        self._blocks: list[Block] = []
        self._addresses: dict[str, int] = {}
        for data in objects:
            self._load(data)
        self.table = (ctypes.c_uint64 * len(functions))(*map(self.address, functions))

    def address(self, name: str) -> int:
        if name not in self._addresses:
            raise ArtifactError(f"the compiled code lacks the function {name!r}")
        return self._addresses[name]

    def _load(self, data: bytes) -> None:
        if not data.startswith(b"\x7fELF\x02\x01"):
            raise ArtifactError("the compiled code is not a 64-bit little-endian ELF object")
        table_offset, count = struct.unpack_from("<Q12xH", data, 0x28)
        sections = [_Section(*struct.unpack_from("<IIQQQQIIQQ", data, table_offset + 64 * i)) for i in range(count)]

        offsets, size = {}, 0
        for number, section in enumerate(sections):
            if section.flags & _ALLOCATED:
                offsets[number] = size + -size % max(section.alignment, 1)
                size = offsets[number] + section.size
        if size > len(data) + _MAX_UNSTORED_BYTES:
            raise ArtifactError("the compiled code is larger than the object that holds it")
        block = Block(size)
        starts = {number: block.address + offset for number, offset in offsets.items()}
        for number, start in starts.items():
            if sections[number].kind != _ZERO_FILLED:
                ctypes.memmove(start, _contents(data, sections[number]), sections[number].size)

        symbols = self._resolve_symbols(data, sections, starts)
        for section in sections:
            if section.kind == _RELOCATIONS and section.info in starts:
                for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", _contents(data, section)):
                    if kind != _ABSOLUTE_64:
                        raise ArtifactError(f"the compiled code uses the unknown ELF relocation {kind}")
                    if offset + 8 > sections[section.info].size:
                        raise ArtifactError("the compiled code has a relocation outside its section")
                    ctypes.c_uint64.from_address(starts[section.info] + offset).value = symbols[symbol] + addend

        if libc.mprotect(ctypes.c_void_p(block.address), ctypes.c_size_t(size), mmap.PROT_READ | mmap.PROT_EXEC):
            raise ArtifactError(f"cannot make memory executable: {os.strerror(ctypes.get_errno())}")
        self._blocks.append(block)

    def _resolve_symbols(self, data: bytes, sections: list[_Section], starts: dict[int, int]) -> list[int]:
        (table,) = [section for section in sections if section.kind == _SYMBOL_TABLE]
        names = _contents(data, sections[table.link])
        addresses = []
        for name_offset, section, value in struct.iter_unpack("<I2xHQ8x", _contents(data, table)):
            name = names[name_offset : names.index(0, name_offset)].decode()
            if section in starts:
                value = self._addresses[name] = starts[section] + value
            elif name and section != _ABSOLUTE_SECTION:
                value = _system_function(name)
            addresses.append(value)
        return addresses


def address_of(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


@cache
def _system_function(name: str) -> int:
    # libgcc converts half-precision floats for CPUs that cannot.
    for library in ("libm.so.6", "libc.so.6", "libgcc_s.so.1"):
        with contextlib.suppress(AttributeError, OSError):
            return address_of(getattr(ctypes.CDLL(library), name))
    raise ArtifactError(f"the compiled code needs {name!r}, which no system library provides")


def _contents(data: bytes, section: _Section) -> bytes:
    if section.offset + section.size > len(data):
        raise ArtifactError("the compiled code has a section outside its object")
    return data[section.offset : section.offset + section.size]
