"""The functions that ONNX Runtime calls: a few x86-64 instructions each, some of which lead to Python.

They stay for good, because ONNX Runtime calls some of them after the interpreter has gone.
"""

import ctypes
import struct
import traceback
from collections.abc import Callable
from typing import Any

from confluir.errors import Error, InputError, UnsupportedError
from confluir.ort.capi import Api, ErrorCode, encode
from confluir.runtime.loader import address_of, make_executable
from confluir.runtime.memory import Block

_ARGUMENTS = 7  # the most that a callback has
_Frame = ctypes.c_size_t * (_ARGUMENTS + 1)  # the arguments, then the result
_Receiver = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def jump(address: int) -> bytes:
    return _load_rax(address) + b"\xff\xe0"  # jmp rax


def returning(value: int | str) -> int:
    """A function that ignores its arguments and returns this number or string."""
    return _install(_load_rax(_string(value) if isinstance(value, str) else value) + b"\xc3")  # ret


def calling(function: Callable[..., int | None], arguments: int, on_escape: bytes = b"\x31\xc0\xc3") -> int:
    """A function that passes its arguments to `function`. If that raises, the code `on_escape` runs (return 0).

    ctypes alone would return whatever is on the stack. No `try` can prevent that, since a signal handler may raise
    before a function's first statement.
    """

    def receive(address: int) -> None:
        frame = _Frame.from_address(address)
        frame[_ARGUMENTS] = function(*frame[:arguments]) or 0

    code = [
        b"\x6a\xff",  # push -1: the result, until Python stores one
        b"\xff\x74\x24\x10",  # push the seventh argument
        b"\x41\x51\x41\x50\x51\x52\x56\x57",  # push r9, r8, rcx, rdx, rsi, rdi
        b"\x48\x89\xe7",  # mov rdi, rsp
        b"\x50",  # push rax, to align the stack
        _load_rax(address_of(keep(_Receiver(receive)))),
        b"\xff\xd0",  # call rax
        b"\x48\x83\xc4\x40\x58",  # add rsp, 64; pop rax
        b"\x48\x83\xf8\xff\x74\x01\xc3",  # cmp rax, -1; je over the next; ret
        on_escape,
    ]
    return _install(b"".join(code))


def reporting(api: Api, function: Callable[..., None], arguments: int) -> int:
    """As `calling`, for a function that returns an `OrtStatus`: an exception becomes one."""

    def guarded(*values: int) -> int | None:
        try:
            function(*values)
        except BaseException as error:
            return api.CreateStatus(_code(error), encode(f"Confluir: {describe(error)}"))
        return None

    interrupted = [
        b"\xbf" + struct.pack("<I", ErrorCode.FAIL),  # mov edi
        b"\x48\xbe" + struct.pack("<Q", _string("Confluir: interrupted")),  # mov rsi
        jump(address_of(api.CreateStatus)),
    ]
    return calling(guarded, arguments, b"".join(interrupted))


def describe(error: BaseException) -> str:
    if isinstance(error, Error):
        return str(error)
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} (at {place.filename}:{place.lineno})"


def keep(value: Any) -> Any:
    """Let `value` outlive the interpreter."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def _code(error: BaseException) -> ErrorCode:
    if isinstance(error, InputError):
        return ErrorCode.INVALID_ARGUMENT
    return ErrorCode.NOT_IMPLEMENTED if isinstance(error, UnsupportedError) else ErrorCode.FAIL


def _load_rax(value: int) -> bytes:
    return b"\x48\xb8" + struct.pack("<Q", value)


def _string(text: str) -> int:
    return ctypes.addressof(keep(ctypes.create_string_buffer(text.encode())))


def _install(code: bytes) -> int:
    block = keep(Block(len(code)))
    ctypes.memmove(block.address, code, len(code))
    make_executable(block)
    return block.address
