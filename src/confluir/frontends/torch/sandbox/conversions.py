"""Lets `float(x)`, `int(x)` and `bool(x)` of a tensor stay symbolic.

Python insists that these return plain numbers, so no tensor class or mode can intercept them, and rebinding the names
would break `isinstance(x, float)`. So where one has stopped a trace, its function runs for the next attempt with those
calls, and nothing else, sent to a stand-in. The function gets its own code back when the capture ends.

The stand-in is part of the new code, so no namespace gains a name. On any other thread, and in a closure that outlives
the capture, it does just what the builtin does.
"""

import dis
import gc
import inspect
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from itertools import pairwise
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch.types import py_sym_types

from confluir.frontends.torch.sandbox.confinement import is_capturing


def _stand_in_code(builtin: str) -> CodeType:
    """Of a function that is made where it is called, since Dynamo takes code for a constant, but no function."""
    source = (
        f"def stand_in(*args, **kwargs): from {__name__} import convert; return convert({builtin}, *args, **kwargs)"
    )
    return compile(source, __file__, "exec").co_consts[0]


_STAND_INS = {builtin: _stand_in_code(builtin) for builtin in ("float", "int", "bool")}


def convert(builtin: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    x: Any = args[0] if len(args) == 1 and not kwargs else None
    is_traced = torch.compiler.is_dynamo_compiling() or is_capturing()
    if not (is_traced and isinstance(x, (torch.Tensor, *py_sym_types))):
        return builtin(*args, **kwargs)
    x = x.item() if isinstance(x, torch.Tensor) else x
    if isinstance(x, torch.SymBool):
        x = x if builtin is bool else torch.sym_ite(x, 1, 0)
    elif builtin is bool:
        return x != 0
    return x if builtin is bool else torch.sym_float(x) if builtin is float else torch.sym_int(x)


def keep_conversions_symbolic(error: BaseException, undo: ExitStack) -> bool:
    """Rebind the conversions in the functions that `error` came through. Returns whether there were any."""
    changed = False
    for frame, _ in traceback.walk_tb(error.__traceback__):
        is_library = frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "confluir")
        if is_library or (code := _rebound(frame.f_code, frame.f_globals)) is None:
            continue
        for function in [_by_name(frame), *gc.get_referrers(frame.f_code)]:
            if isinstance(function, FunctionType) and function.__code__ is frame.f_code:
                undo.callback(setattr, function, "__code__", function.__code__)
                function.__code__, changed = code, True
    return changed


def _by_name(frame: FrameType) -> Any:
    """The collector finds any function, but not after `gc.freeze`."""
    first, *rest = frame.f_code.co_qualname.split(".")
    found = frame.f_globals.get(first)
    for name in rest:
        found = getattr(found, name, None)
    return inspect.unwrap(found) if isinstance(found, FunctionType) else None


def _rebound(code: CodeType, shadowing: dict[str, Any]) -> CodeType | None:
    """`code` with its calls of the conversions, and those of the code nested in it, sent to the stand-ins."""
    constants = [_rebound(x, shadowing) or x if isinstance(x, CodeType) else x for x in code.co_consts]
    instructions = bytearray(code.co_code)
    for load, following in pairwise(each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"):
        if _loads_callee(load, following) and load.argval in _STAND_INS.keys() - shadowing.keys():
            end = next(
                each.offset for each in dis.get_instructions(code) if each.offset > load.offset
            )  # past its cache
            instructions[load.offset : end] = _make_callee(len(constants), end - load.offset)
            constants.append(_STAND_INS[load.argval])
    if list(map(id, constants)) == list(map(id, code.co_consts)):
        return None
    return code.replace(co_code=bytes(instructions), co_consts=tuple(constants))


def _loads_callee(load: dis.Instruction, following: dis.Instruction) -> bool:
    """The lowest bit marks a name that is about to be called, unlike the `float` of `isinstance(x, float)`."""
    is_called = load.opname == "LOAD_GLOBAL" and (load.arg or 0) & 1 == 1
    return is_called and following.opname not in ("LOAD_ATTR", "LOAD_METHOD")


def _make_callee(constant: int, room: int) -> bytes:
    """Instructions that fill `room` bytes, and push what a call needs of a function with the code in this constant."""
    make = [("EXTENDED_ARG", constant >> 8), ("LOAD_CONST", constant & 0xFF), ("MAKE_FUNCTION", 0)]
    steps = [*make, ("PUSH_NULL", 0)] if sys.version_info >= (3, 13) else [("PUSH_NULL", 0), *make]
    # The padding comes first, where it swallows any prefix of the old instruction.
    steps = [("NOP", 0)] * (room // 2 - len(steps)) + steps
    return bytes(byte for name, argument in steps for byte in (dis.opmap[name], argument))
