"""A function of the torch dialect as plain Python objects, which are quick to run many times."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch_mlir import ir

from confluir.frontends.torch.sandbox.source_lines import Frames
from confluir.frontends.torchscript.functions import CONSTANT
from confluir.frontends.torchscript.graphs import is_users
from confluir.ir.context import main_function
from confluir.lowering.unsupported import op_name


@dataclass(frozen=True, eq=False)
class Instruction:
    """Values are numbered."""

    name: str
    operands: tuple[int, ...]
    results: tuple[int, ...]
    detail: Any  # a constant's value, or the name of a slot or an attribute
    blocks: tuple[Block, ...]
    frames: Frames
    is_mutable: bool  # whether it gives a tensor that may be changed in place

    @property
    def where(self) -> str:
        return "{}:{}".format(*self.frames[0]) if self.frames else "an unknown line"

    @cached_property
    def used(self) -> frozenset[int]:
        """Its operands, and those of all that is inside it."""
        inner = [(*block.results, *(n for each in block.instructions for n in each.used)) for block in self.blocks]
        return frozenset(self.operands).union(*inner)


@dataclass(frozen=True, eq=False)
class Block:
    arguments: tuple[int, ...]
    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]

    def walk(self) -> Iterator[Instruction]:
        for instruction in self.instructions:
            yield instruction
            for block in instruction.blocks:
                yield from block.walk()


def read_code(module: ir.Module, constants: Sequence[Any]) -> Block:
    numbers: dict[ir.Value, int] = {}

    def numbered(values: Sequence[ir.Value]) -> tuple[int, ...]:
        return tuple(numbers.setdefault(value, len(numbers)) for value in values)

    def read_block(block: ir.Block) -> Block:
        *body, ending = (op.operation for op in block)
        return Block(numbered(block.arguments), tuple(map(read_op, body)), numbered(ending.operands))

    def read_op(op: ir.Operation) -> Instruction:
        blocks = tuple(read_block(region.blocks[0]) for region in op.regions)
        frames = _frames(op.location)
        frames = [frame for frame in frames if is_users(frame[0])] or frames
        is_mutable = op.name != "torch.tensor.literal" and any(str(x.type) == "!torch.tensor" for x in op.results)
        operands, results = numbered(op.operands), numbered(op.results)
        return Instruction(op_name(op), operands, results, _detail(op, constants), blocks, frames, is_mutable)

    return read_block(main_function(module).regions[0].blocks[0])


def _detail(op: ir.Operation, constants: Sequence[Any]) -> Any:
    if CONSTANT in op.attributes:
        return constants[op.attributes[CONSTANT].value]
    detail = next((op.attributes[name].value for name in ("slot", "value") if name in op.attributes), None)
    return torch.device(detail) if op.name == "torch.constant.device" else detail


def _frames(location: ir.Location) -> Frames:
    if isinstance(location, ir.CallSiteLoc):
        return _frames(location.callee) + _frames(location.caller)
    return [(location.filename, location.start_line)] if isinstance(location, ir.FileLineColLoc) else []
