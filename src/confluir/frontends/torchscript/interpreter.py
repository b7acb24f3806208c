"""Runs the flattened function on fake tensors, which gives each value its shape and dtype.

This takes the place of upstream's type refinement. PyTorch's own meta functions know every op, keep dynamic sizes
as formulas, and let torch remove the updates in place that MaximizeValueSemantics had to leave.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from confluir.errors import CompileError, Error, UnsupportedError
from confluir.frontends.torch.failures import class_for
from confluir.frontends.torch.source_lines import current_line, running_at
from confluir.frontends.torchscript import control, markers
from confluir.frontends.torchscript.builtins import evaluate
from confluir.frontends.torchscript.code import Block, Instruction
from confluir.frontends.torchscript.memory import Memory
from confluir.frontends.torchscript.schemas import NORMS, STATISTICS, TRAINING, written_arguments
from confluir.frontends.torchscript.slots import Slots
from confluir.frontends.torchscript.values import Box, boxed, depends_on_data, settled

_CONSTRUCTS = {"prim.If": "the branch", "prim.Loop": "the loop"}
_EXPLAINED = "has_line"


@dataclass
class Choices:
    """Where a region was made of what could have been followed. These last from one run of the source to the next."""

    allowed: bool = True
    made: set[tuple[Instruction, int]] = field(default_factory=set)


class Interpreter:
    def __init__(self, code: Block, slots: Slots, choices: Choices) -> None:
        self.slots, self.values = slots, dict[int, Any]()
        self.effects: list[torch.Tensor] = []
        self.depth = 0  # of the real regions that are being traced
        self.definitions = {number: each for each in code.walk() for number in each.results}
        self.memory = Memory(is_written=any(map(self._may_write, code.walk())))
        self._code, self._choices = code, choices
        self._visits: Counter[Instruction] = Counter()

    def call(self, arguments: Sequence[Any]) -> Any:
        self.memory.observe((tuple(arguments), tuple(self.slots.initial.values())))
        try:
            (result,) = self.run(self._code, arguments)
        except control.Raised as error:
            raise CompileError(f"for arguments like the example's, {error}") from None
        tensors = [x for x in torch.utils._pytree.tree_leaves(arguments) if isinstance(x, torch.Tensor)]
        self.memory.require_current((result, *tensors, *self.slots.initial.values(), *self.slots.assignable.values()))
        self.slots.require_apart(self.memory)
        self.slots.write_back()
        if self.effects:
            markers.keep(self.effects)
        return result

    def run(self, block: Block, arguments: Sequence[Any] = ()) -> list[Any]:
        self.values.update(zip(block.arguments, arguments, strict=True))
        self.memory.see(tuple(arguments))
        for instruction in block.instructions:
            with running_at(instruction.frames), _explained(instruction):
                results = self._step(instruction, [self.values[number] for number in instruction.operands])
            self.memory.see(tuple(results))
            self.values.update(zip(instruction.results, results, strict=True))
        return [self.values[number] for number in block.results]

    def check(self, condition: Any, expected: str) -> None:
        """Make a call fail unless `condition` holds. Outside regions, one on sizes becomes a limit on the inputs."""
        if self.depth or depends_on_data(condition):
            if settled(condition) is not True:
                self.effects.append(markers.check(boxed(condition), expected))
        elif not condition:
            raise control.Raised(f"the code at {current_line()} needs {expected}")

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

    def _step(self, instruction: Instruction, operands: list[Any]) -> list[Any]:
        name = instruction.name
        self.memory.require_current(tuple(operands))
        if name.startswith("constant."):
            return [instruction.detail]
        if name == "global_slot.get":
            return [self.slots.get(instruction.detail)]
        if name == "global_slot.set":
            self.slots.set(instruction.detail, operands[0], always=not self.depth)
            return []
        if name == "prim.If":
            return control.branch(self, instruction, *operands)
        if name == "prim.Loop":
            return control.loop(self, instruction, *operands)
        if name == "prim.RaiseException":
            raise control.Raised(f"the code at {instruction.where} raises {_exception(*operands)}")
        written = [operands[position] for position in written_arguments(name)]
        if name in NORMS and operands[TRAINING]:
            written += [statistic for statistic in operands[STATISTICS] if statistic is not None]
        for target in written:
            self.memory.will_change(target)
        result = evaluate(self, instruction, operands)
        for target in written:
            self.memory.has_changed(target)
        if instruction.is_mutable and self.memory.is_written and isinstance(result, Box) and result.dtype:
            result = result.tensor()
        is_spread = len(instruction.results) != 1 or name in ("prim.TupleUnpack", "prim.ListUnpack")
        results = list(result if instruction.results else ()) if is_spread else [result]
        if len(results) != len(instruction.results):
            raise control.Raised(f"the code at {instruction.where} cannot unpack {len(results)} values")
        return results


def _exception(message: str, kind: str | None = None) -> str:
    return f"{kind.removeprefix('builtins.')}: {message}" if kind else message


@contextmanager
def _explained(instruction: Instruction) -> Iterator[None]:
    """An error names the innermost op and its line, and no other."""
    try:
        yield
    except control.Raised:
        raise
    except Exception as error:
        if _EXPLAINED in vars(error):
            raise
        located = _located(error, instruction)
        vars(located)[_EXPLAINED] = True
        raise located from (error.__cause__ if isinstance(error, Error) else error)


def _located(error: Exception, instruction: Instruction) -> Error:
    what = f"{_CONSTRUCTS.get(instruction.name, instruction.name)} at {instruction.where}"
    if isinstance(error, GuardOnDataDependentSymNode):
        return UnsupportedError(f"cannot compile {what}: it needs a number that depends on data to be a constant")
    if isinstance(error, UnsupportedError):
        return UnsupportedError(f"cannot compile {what}: {error}")
    return class_for(error)(f"{what} failed: {type(error).__name__}: {str(error).strip()}")
