"""Where the running loops are, what Helion's symbols stand for, and which lanes of a tile are real.

A tile always has the size of its block, as on a GPU, so kernels that depend on that mean the same here. At a ragged
edge the lanes past the end load as zero, and are left out of stores, reductions and contractions.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Any

import sympy
import torch
from torch_mlir import ir

from confluir.errors import UnsupportedError
from confluir.formula import Size, Symbol, is_nonnegative, minimum
from confluir.frontends.helion.internals import BoundView
from confluir.frontends.helion.parameters import Parameters
from confluir.frontends.torch.sizes.formulas import to_formula
from confluir.ir import ops
from confluir.ir.builder import Builder
from confluir.ir.context import create
from confluir.ir.numbers import Condition
from confluir.ir.tensor import Operand, Tensor, as_tensor
from confluir.lowering.registry import RuleSet


@dataclass(frozen=True)
class Position:
    """One iteration of a loop over a block."""

    begin: Size
    size: Size
    limit: Size  # where the loop ends
    count: Size
    is_whole: bool  # whether no tile of this loop passes the limit
    lengths: tuple[Tensor, list[int | None]] | None = None  # of a jagged loop's rows, with their blocks

    @property
    def extent(self) -> Size:
        return self.size if self.is_whole else minimum(self.size, self.limit - self.begin)


def symbol_name(block: int) -> str:
    return f"block_size_{block}"


class Tiles:
    def __init__(
        self, view: BoundView, builder: Builder, parameters: Parameters, given: Mapping[int, int], masks_in_linalg: bool
    ) -> None:
        self._view, self._builder, self._parameters = view, builder, parameters
        self._masks_in_linalg = masks_in_linalg
        self.running: dict[int, Position] = {}
        self._sizes: dict[int, Size] = dict(given)
        for block in view.open_blocks():
            if block not in given:
                value = create("loom.get_symbol", ir.IndexType.get(), symbol=ir.StringAttr.get(symbol_name(block)))
                self._sizes[block] = builder.define_size(Symbol(symbol_name(block), 1), value)

    def size(self, block: int) -> Size:
        return self._sizes[block] if block in self._sizes else self.convert(self._view.fixed_size(block))

    def convert(self, number: Any) -> Size:
        """An integer of Helion's as a formula."""
        try:
            return self._formula(self._view.expression(number))
        except KeyError:
            raise UnsupportedError(f"the size {number} is not known here") from None

    def number(self, value: Any) -> Any:
        """Any symbolic number of Helion's, as the op builder takes it."""
        if isinstance(value, torch.SymInt):
            return self.convert(value)
        expression = self._view.expression(value)
        if not expression.free_symbols:
            return float(expression) if isinstance(value, torch.SymFloat) else bool(expression)
        try:
            if isinstance(value, torch.SymFloat):
                return self._parameters.real(expression)
            if any(map(self._view.role, expression.free_symbols)):
                return Condition(self._formula(expression))
            return Condition(self._parameters.integer(expression) - 1)
        except KeyError:
            raise UnsupportedError(f"{expression} cannot be carried into a nested loop or branch") from None

    def blocks_of(self, fake: Any) -> list[int | None]:
        return [self._view.block_of(size) for size in getattr(fake, "shape", fake)]

    def lined_up(self, x: Tensor, fake: Any, whole: Any) -> Tensor:
        """`x` ready to broadcast to `whole`. Helion matches dimensions by block, and failing that from the right."""
        own, blocks = self.blocks_of(fake), self.blocks_of(whole)
        if len(own) >= len(blocks) or len(own) != x.rank:
            return x
        shape: list[Size] = [1] * len(blocks)
        place = len(blocks)
        for size, block in zip(reversed(x.shape), reversed(own), strict=True):
            matches = [dim for dim in range(place) if block is not None and blocks[dim] == block]
            place = max(matches, default=place - 1)
            if place < 0:
                return x
            shape[place] = size
        return x if place == len(blocks) - x.rank else x.reshape(shape)

    def mask(
        self, shape: Sequence[Size], blocks: Sequence[int | None], dims: Sequence[int] | None = None
    ) -> Tensor | None:
        """Which lanes are real along `dims`, ready to broadcast against `shape`; None if all are."""
        with self.index_arithmetic():
            return self._mask(shape, blocks, dims)

    @contextmanager
    def index_arithmetic(self) -> Iterator[None]:
        """TOSA and StableHLO take no run-time scalars, so for them what we compute from positions goes to linalg."""
        intercept = self._builder.intercept
        self._builder.intercept = RuleSet(to_linalg=True) if self._masks_in_linalg else intercept
        try:
            yield
        finally:
            self._builder.intercept = intercept

    def _mask(self, shape: Sequence[Size], blocks: Sequence[int | None], dims: Sequence[int] | None) -> Tensor | None:
        masks = []
        for dim in range(len(shape)) if dims is None else dims:
            block = blocks[dim]
            if block is None or (position := self.running.get(block)) is None:
                continue
            lanes = ops.arange(shape[dim]).reshape([shape[dim]] + [1] * (len(shape) - 1 - dim))
            if position.lengths and (lengths := _aligned(*position.lengths, blocks)):
                masks.append(lanes + position.begin < lengths[0])
            if not position.is_whole and not is_nonnegative(position.limit - position.begin - position.size):
                masks.append(lanes < position.limit - position.begin)
        return reduce(Tensor.__and__, masks) if masks else None

    def masked(self, x: Tensor, fake: Any, dims: Sequence[int] | None, other: Operand) -> Tensor:
        mask = self.mask(x.shape, self.blocks_of(fake), dims)
        return x if mask is None else x.where(mask, as_tensor(other, x.dtype))

    def extent(self, size: Size, block: int | None) -> Size:
        """How many lanes are real along a dimension."""
        return self.running[block].extent if block in self.running and block is not None else size

    def _formula(self, expression: Any) -> Size:
        try:
            return to_formula(expression, self._meaning)
        except KeyError:
            if not any(map(self._view.role, expression.free_symbols)):
                return self._parameters.integer(expression)  # the host can compute what we cannot
            raise

    def _meaning(self, name: sympy.Symbol) -> Size:
        if (found := self._view.role(name)) is None:
            return self._parameters.integer(name)
        role, block = found
        if role == "size":
            return self.size(block)
        position = self.running[block]
        if role in ("end", "extent"):
            return position.extent + position.begin * (role == "end")
        return {"begin": position.begin, "count": position.count, "id": position.begin // position.size}[role]


def _aligned(lengths: Tensor, own: Sequence[int | None], blocks: Sequence[int | None]) -> list[Tensor]:
    """`lengths` with its dimensions where `blocks` has them; nothing, if some are missing there."""
    if any(block is None or block not in blocks for block in own):
        return []
    places = [blocks.index(block) for block in own]
    sizes = dict(zip(places, lengths.shape, strict=True))
    ordered = lengths.permute(sorted(range(lengths.rank), key=places.__getitem__))
    return [ordered.reshape([sizes.get(dim, 1) for dim in range(len(blocks))])]
