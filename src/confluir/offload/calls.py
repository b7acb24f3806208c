"""Calls of C functions, written down in Python and made by native code, so that a provider needs no C compiler."""

from __future__ import annotations

import ctypes
import struct
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from confluir.runtime.loader import address_of
from confluir.runtime.offload_abi import FLOAT_ARGUMENTS, FRAME_WORDS, INTEGER_ARGUMENTS, UNCHECKED, Word

_Term = tuple[int, int]  # a word of the frame, and a constant to add to it


@dataclass(frozen=True)
class Address:
    """An address that is only known once the program runs. Adding an integer moves it by that many bytes."""

    of: Any  # a tensor's id, a variable, or a name
    offset: int = 0

    def __add__(self, offset: int) -> Address:
        return Address(self.of, self.offset + int(offset))


WORKSPACE = Address("workspace")


class Variable:
    """A word that starts as zero in each execution. Pass its `address` for a function to fill in, and then itself."""

    @property
    def address(self) -> Address:
        return Address(self)


class Call:
    """A function of a ctypes library, with its arguments. Any status but `success` fails the program's call.

    `undo` runs at the end of the region, even a failed one, provided that this call succeeded.
    """

    def __init__(self, function: Any, /, *arguments: Any, success: int | None = 0, undo: Call | None = None) -> None:
        if not isinstance(function, ctypes._CFuncPtr):  # type: ignore[attr-defined]
            raise TypeError(f"Call takes a function of a ctypes library, got {type(function).__name__}")
        self.function, self.undo = function, undo
        self.success = None if function.restype is None else success
        self.name: str = getattr(function, "__name__", "a function")
        self.arguments = [_prepared(argument, self.name) for argument in arguments]
        floats = sum(map(_is_float, self.arguments))
        if floats > FLOAT_ARGUMENTS or len(arguments) - floats > INTEGER_ARGUMENTS:
            limit = f"{INTEGER_ARGUMENTS} integers or pointers and {FLOAT_ARGUMENTS} floats"
            raise TypeError(f"{self.name}: a Call takes at most {limit}")


class Script:
    """Calls in the form that generated code runs. `places` resolves each address that is not a variable's."""

    def __init__(self, calls: Sequence[Call], places: Mapping[Any, _Term], buffer_count: int) -> None:
        self.calls, self._places = list(calls), places  # the calls keep what they point to alive
        self._next_word = Word.BUFFERS + buffer_count
        self._variables: dict[Variable, int] = {}
        self._moves: list[int] = []
        steps = [(number, call, call.success) for number, call in enumerate(calls)]
        steps += [(number, call.undo, None) for number, call, _ in reversed(steps) if call.undo]
        self.words = array("q", [len(steps)])
        for number, call, success in steps:
            self._moves = []
            integers = [self._term(x) for x in call.arguments if not _is_float(x)]
            floats = [
                (Word.ZERO, struct.unpack("q", bytes(x).ljust(8, b"\0"))[0]) for x in filter(_is_float, call.arguments)
            ]
            self._move(Word.INTEGERS, integers)
            self._move(Word.FLOATS, floats)
            expected = UNCHECKED if success is None else success
            self.words.extend([address_of(call.function), number, expected, len(self._moves) // 3, *self._moves])
        if self._next_word > FRAME_WORDS:
            raise ValueError(f"a region's tensors, variables and lists may take about {FRAME_WORDS} words in all")

    @property
    def address(self) -> int:
        return self.words.buffer_info()[0]

    def _term(self, argument: Any) -> _Term:
        if isinstance(argument, Variable):
            return self._word_of(argument), 0
        if isinstance(argument, list):
            return Word.FRAME, 8 * self._allocate([self._term(item) for item in argument])
        if not isinstance(argument, Address):
            return Word.ZERO, _word(argument)
        if isinstance(argument.of, Variable):
            return Word.FRAME, 8 * self._word_of(argument.of) + argument.offset
        if argument.of not in self._places:
            raise ValueError("only a region's inputs and its output have an address; keep the rest in WORKSPACE")
        word, offset = self._places[argument.of]
        return word, offset + argument.offset

    def _word_of(self, variable: Variable) -> int:
        if variable not in self._variables:
            self._variables[variable] = self._allocate([(Word.ZERO, 0)])
        return self._variables[variable]

    def _allocate(self, terms: Sequence[_Term]) -> int:
        first, self._next_word = self._next_word, self._next_word + len(terms)
        self._move(first, terms)
        return first

    def _move(self, first: int, terms: Sequence[_Term]) -> None:
        for destination, term in enumerate(terms, first):
            self._moves += [destination, *term]


def _is_float(argument: Any) -> bool:
    return isinstance(argument, ctypes.c_float | ctypes.c_double)


def _prepared(argument: Any, function: str) -> Any:
    if isinstance(argument, list | tuple):
        return [_prepared(item, function) for item in argument]
    if isinstance(argument, bytes):
        return ctypes.create_string_buffer(argument)
    if not (isinstance(argument, Address | Variable) or _is_float(argument)):
        try:
            _word(argument)
        except (TypeError, ctypes.ArgumentError):
            kinds = "an integer, a c_float or c_double, a ctypes object, an address, a Variable or a list"
            raise TypeError(f"{function}: expected {kinds}, got {type(argument).__name__}") from None
    return argument


def _word(argument: Any) -> int:
    if isinstance(argument, ctypes.Structure | ctypes.Union):
        return ctypes.addressof(argument)
    if isinstance(argument, str):  # ctypes would point to a copy, and free it
        raise TypeError
    if isinstance(argument, ctypes._SimpleCData) and isinstance(argument.value, int):
        argument = argument.value
    return ctypes.c_int64(argument.__index__() if hasattr(argument, "__index__") else address_of(argument)).value
