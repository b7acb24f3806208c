"""Short functions in x86-64 machine code, for a C library that has to call into Python."""

import struct

ELF_MACHINE = 62
MAX_ARGUMENTS = 7


def jump(address: int) -> bytes:
    return _load_rax(address) + b"\xff\xe0"  # jmp rax


def jump_with(address: int, first: int, second: int) -> bytes:
    """With these two arguments in place of the caller's."""
    return b"\x48\xbf" + struct.pack("<Q", first) + b"\x48\xbe" + struct.pack("<Q", second) + jump(address)  # rdi, rsi


def give(value: int) -> bytes:
    return _load_rax(value) + b"\xc3"  # ret


def call_with_frame(address: int, otherwise: bytes) -> bytes:
    """Passes the address of `MAX_ARGUMENTS` words and one for the result. If that stays -1, `otherwise` runs."""
    instructions = [
        b"\x6a\xff",  # push -1
        b"\xff\x74\x24\x10",  # push the seventh argument
        b"\x41\x51\x41\x50\x51\x52\x56\x57",  # push r9, r8, rcx, rdx, rsi, rdi
        b"\x48\x89\xe7",  # mov rdi, rsp
        b"\x50",  # push rax, to align the stack
        _load_rax(address),
        b"\xff\xd0",  # call rax
        b"\x48\x83\xc4\x40\x58",  # add rsp, 64; pop rax
        b"\x48\x83\xf8\xff\x74\x01\xc3",  # cmp rax, -1; je over the next; ret
    ]
    return b"".join(instructions) + otherwise


def _load_rax(value: int) -> bytes:
    return b"\x48\xb8" + struct.pack("<Q", value)
