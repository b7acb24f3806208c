"""The state of one run of a function, which the ops, branches and loops read and change."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from confluir.errors import Error
from confluir.frontends.torch.sandbox.source_lines import current_line
from confluir.frontends.torchscript import markers
from confluir.frontends.torchscript.code import Block, Instruction
from confluir.frontends.torchscript.memory import AliasTracker
from confluir.frontends.torchscript.schemas import NORMS, TRAINING, written_arguments
from confluir.frontends.torchscript.slots import Slots
from confluir.frontends.torchscript.values import boxed, depends_on_data, settled


class ProgramRaises(Exception):
    """The program raises an exception."""


@dataclass
class RegionChoices:
    """Where a region was made of what could have been followed. These last from one run of the source to the next."""

    allowed: bool = True
    made: set[tuple[Instruction, int]] = field(default_factory=set)


class Machine(ABC):
    def __init__(self, code: Block, slots: Slots, choices: RegionChoices) -> None:
        self.slots, self.values = slots, dict[int, Any]()
        self.effects: list[torch.Tensor] = []
        self.depth = 0  # of the real regions that are being traced
        self.definitions = {number: each for each in code.walk() for number in each.results}
        self.memory = AliasTracker(is_written=any(map(self._may_write, code.walk())))
        self.code, self._choices = code, choices
        self._visits: Counter[Instruction] = Counter()

    @abstractmethod
    def run(self, block: Block, arguments: Sequence[Any] = ()) -> list[Any]:
        """The results of the block."""

    def check(self, condition: Any, expected: str) -> None:
        """Make a call fail unless `condition` holds. Outside regions, one on sizes becomes a limit on the inputs."""
        if self.depth or depends_on_data(condition):
            if settled(condition) is not True:
                self.effects.append(markers.check(boxed(condition), expected))
        elif not condition:
            raise ProgramRaises(f"the code at {current_line()} needs {expected}")

    @contextmanager
    def choosing(self, instruction: Instruction, wanted: bool, is_optional: bool) -> Iterator[bool]:
        """Whether to make a region. If one that is optional fails, the caller goes on to follow the example.

        A run at small sizes makes the regions of the first run, so that the two can be compared.
        """
        self._visits[instruction] += 1
        key, stale = (instruction, self._visits[instruction]), set(self.memory.stale)
        is_real = key in self._choices.made or (wanted and (self._choices.allowed or not is_optional))
        try:
            yield is_real
        except Error:
            if not is_optional:
                raise
            self.memory.stale = stale
        else:
            if is_real and is_optional:
                self._choices.made.add(key)

    def _may_write(self, instruction: Instruction) -> bool:
        if instruction.name not in NORMS:
            return bool(written_arguments(instruction.name))
        flag = self.definitions.get(instruction.operands[TRAINING])
        return flag is None or flag.detail is not False
