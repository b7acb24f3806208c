"""Runs the flattened function on fake tensors, which gives each value its shape and dtype.

This takes the place of upstream's type refinement. PyTorch's own meta functions know every op, keep dynamic sizes
as formulas, and let torch remove the updates in place that MaximizeValueSemantics had to leave.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from confluir.errors import CompileError, Error, UnsupportedError
from confluir.frontends.torch.sandbox.failures import class_for
from confluir.frontends.torch.sandbox.source_lines import running_at
from confluir.frontends.torchscript import control, markers
from confluir.frontends.torchscript.builtins import evaluate
from confluir.frontends.torchscript.code import Block, Instruction
from confluir.frontends.torchscript.machine import Machine, ProgramRaises
from confluir.frontends.torchscript.schemas import NORMS, STATISTICS, TRAINING, written_arguments
from confluir.frontends.torchscript.values import Box

_CONSTRUCTS = {"prim.If": "the branch", "prim.Loop": "the loop"}
_EXPLAINED = "has_line"


class Interpreter(Machine):
    def call(self, arguments: Sequence[Any]) -> Any:
        self.memory.observe((tuple(arguments), tuple(self.slots.initial.values())))
        try:
            (result,) = self.run(self.code, arguments)
        except ProgramRaises as error:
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
            raise ProgramRaises(f"the code at {instruction.where} raises {_exception(*operands)}")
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
            raise ProgramRaises(f"the code at {instruction.where} cannot unpack {len(results)} values")
        return results


def _exception(message: str, kind: str | None = None) -> str:
    return f"{kind.removeprefix('builtins.')}: {message}" if kind else message


@contextmanager
def _explained(instruction: Instruction) -> Iterator[None]:
    """An error names the innermost op and its line, and no other."""
    try:
        yield
    except ProgramRaises:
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
