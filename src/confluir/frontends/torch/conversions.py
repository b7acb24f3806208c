"""Lets `float(x)`, `int(x)` and `bool(x)` of a tensor stay symbolic.

Python insists that these return plain numbers, so no tensor class or mode can intercept them. Where one has stopped a
trace, its function runs for the next attempt with those calls, and nothing else, bound to the stand-ins here.

Other threads, and closures that the attempt leaves behind, may run that code too, and for any length of time. So on a
real value a stand-in is the builtin, and it stays among the builtins for good, under a name that no source can spell.
"""

import dis
import gc
import inspect
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.types import py_sym_types

_PREFIX = "confluir."
_LARGEST_ARGUMENT = 255  # of an instruction without a prefix


def _is_traced(x: torch.Tensor) -> bool:
    # The lazy frontend's tensors are real, and only its mode, which belongs to this thread, tells them apart.
    return torch.compiler.is_dynamo_compiling() or is_fake(x) or torch._C._len_torch_dispatch_stack() > 0


def _convert(builtin: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    x: Any = args[0] if len(args) == 1 and not kwargs else None
    if not (isinstance(x, py_sym_types) or (isinstance(x, torch.Tensor) and _is_traced(x))):
        return builtin(*args, **kwargs)
    x = x.item() if isinstance(x, torch.Tensor) else x
    if isinstance(x, torch.SymBool):
        x = x if builtin is bool else torch.sym_ite(x, 1, 0)
    elif builtin is bool:
        return x != 0
    return x if builtin is bool else torch.sym_float(x) if builtin is float else torch.sym_int(x)


_STAND_INS = {_PREFIX + builtin.__name__: partial(_convert, builtin) for builtin in (float, int, bool)}


def keep_conversions_symbolic(error: BaseException, undo: ExitStack) -> bool:
    """Rebind the conversions in the functions that `error` came through. Returns whether there were any."""
    changed = False
    for frame, _ in traceback.walk_tb(error.__traceback__):
        is_library = frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "confluir")
        if is_library or (code := _rebound(frame.f_code, frame.f_globals)) is None:
            continue
        for function in [_by_name(frame), *gc.get_referrers(frame.f_code)]:
            if isinstance(function, FunctionType) and function.__code__ is frame.f_code:
                frame.f_builtins.update(_STAND_INS)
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
    names, instructions = (*code.co_names, *_STAND_INS), bytearray(code.co_code)
    for load, following in pairwise(each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"):
        # The lowest bit marks a name that is about to be called, unlike the `float` of `isinstance(x, float)`.
        is_call = (
            load.opname == "LOAD_GLOBAL"
            and (load.arg or 0) & 1
            and following.opname not in ("LOAD_ATTR", "LOAD_METHOD")
        )
        if is_call and load.argval not in shadowing and _PREFIX + load.argval in _STAND_INS:
            argument = 2 * names.index(_PREFIX + load.argval) + 1
            if argument <= _LARGEST_ARGUMENT:
                instructions[load.offset + 1] = argument
    constants = tuple(_rebound(x, shadowing) or x if isinstance(x, CodeType) else x for x in code.co_consts)
    if instructions == code.co_code and all(new is old for new, old in zip(constants, code.co_consts, strict=True)):
        return None
    return code.replace(co_names=names, co_code=bytes(instructions), co_consts=constants)
