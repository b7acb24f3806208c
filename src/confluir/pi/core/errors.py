"""Mistakes in model code. Each is also the built-in exception that PyTorch raises, and names the user's line."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterable
from types import FrameType

from confluir import errors
from confluir.errors import CompileError, UnsupportedError

_OURS = os.path.dirname(errors.__file__) + os.sep
_ENTRY_POINTS = _OURS + "api" + os.sep
_MAX_FRAMES = 6


def user_frames(stack: Iterable[tuple[FrameType, int]] | None = None) -> list[tuple[str, int]]:
    """The user's part of the call stack, innermost first, as far as the call of `capture` if any lies inside it."""
    frames: list[tuple[str, int]] = []
    for frame, line in traceback.walk_stack(sys._getframe(1)) if stack is None else stack:
        name = frame.f_code.co_filename
        if len(frames) == _MAX_FRAMES or (frames and name.startswith(_ENTRY_POINTS)):
            break
        if not name.startswith((_OURS, contextlib.__file__)):
            frames.append((name, line))
    return frames


def user_line(stack: Iterable[tuple[FrameType, int]] | None = None) -> str:
    return next((f"{name}:{line}" for name, line in user_frames(stack) or user_frames()), "an unknown line")


class _Located(Exception):
    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.line = user_line()

    def __str__(self) -> str:
        return f"{self.args[0]} (at {self.line})"


class OperandError(_Located, CompileError, RuntimeError, ValueError):
    """Shapes, dtypes or settings that do not fit together."""


class OutOfRange(_Located, CompileError, IndexError):
    """A dimension or an index that the tensor does not have."""


class ArgumentError(_Located, CompileError, TypeError):
    """Arguments that fit no form of the function."""


class Refused(_Located, UnsupportedError, RuntimeError):
    """Valid in PyTorch, but not here."""


class NotInferred(Refused):
    """Neither a rule nor torch-mlir knows the type of an op's result."""


class ScopeEnded(Refused):
    """A value has outlived the capture, branch or loop body that made it."""


class NoValue(Refused, TypeError):
    """Python asked for a value that exists only once the program runs."""


def require(holds: object, message: str) -> None:
    if not holds:
        raise OperandError(message)


def require_one_of(name: str, value: object, choices: Iterable[object]) -> None:
    allowed = list(choices)
    require(value in allowed, f"{name}: expected one of {', '.join(map(repr, allowed))}, got {value!r}")


def no_value(purpose: str) -> NoValue:
    return NoValue(
        f"{purpose} needs a tensor's value, which exists only when the compiled program runs. To branch or loop on it"
        " use pi.cond or pi.while_loop, and to choose between elements use pi.where"
    )
