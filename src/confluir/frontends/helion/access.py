"""Loads, stores and atomics on host tensors: slices where the index allows, `helion` ops elsewhere.

No access leaves its tensor. What lies outside loads as zero, and is not stored. As in Helion's other
backends, a dimension of size 1 is broadcast: every index into it means 0.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch_mlir import ir

from confluir import dtypes
from confluir.errors import UnsupportedError
from confluir.formula import Formula, Size, ceildiv, is_nonnegative, maximum, minimum
from confluir.frontends.helion.internals import BoundView
from confluir.frontends.helion.tiles import Tiles
from confluir.ir import ops
from confluir.ir.builder import active_builder
from confluir.ir.numbers import to_tensor
from confluir.ir.tensor import Number, Tensor, TensorType, as_tensor
from confluir.ir.types import builtin_tensor_type
from confluir.lowering.linalg import movement
from confluir.lowering.linalg.loops import filled

_ATOMIC_OPS = {  # for floats, signed and unsigned integers
    "add": ("addf", "addi", "addi"),
    "max": ("maximumf", "maxsi", "maxui"),
    "min": ("minimumf", "minsi", "minui"),
    **{name: (None, f"{name}i", f"{name}i") for name in ("and", "or", "xor")},
    **{name: (name, name, name) for name in ("xchg", "cas")},
}


@dataclass(frozen=True)
class _Run:
    """`size` positions from `begin` on, of which the first `extent` are real."""

    begin: Size
    size: Size = 1
    extent: Size = 1
    step: Size = 1


class HostAccess:
    """`host[index]`, where `fakes` is the index as Helion traced it."""

    def __init__(
        self, view: BoundView, tiles: Tiles, host: Tensor, fake: Any, index: Sequence[Any], fakes: Sequence[Any]
    ) -> None:
        self._tiles, self._host = tiles, host
        fake_shape, spans = view.indexed_shape(fake, fakes)
        self._blocks = tiles.blocks_of(fake_shape)
        shape = [tiles.convert(size) for size in fake_shape]
        entries = [entry for entry in zip(index, fakes, spans, strict=True) if entry[0] is not None]
        self._spans = [span for _, _, span in entries]
        self._positions: list[_Run | Tensor] = []
        self._is_slice = True
        for (entry, traced, span), length in zip(entries, host.shape, strict=True):
            position: _Run | Tensor
            if (block := view.block_of(traced)) is not None:
                position = self._tile(block, length)
            elif isinstance(entry, slice):
                position = _slice(entry, length)
                shape[span.start] = position.size
            elif isinstance(entry, Tensor | Number):
                position = to_tensor(entry) * 0 if length == 1 else to_tensor(entry)
            else:
                position = _Run(0 if length == 1 else entry + length * _is_negative(entry))
            self._positions.append(position)
            self._is_slice &= isinstance(position, _Run) and position.step != 0 and is_nonnegative(position.begin)
        self.shape = tuple(shape)

    def load(self, mask: Tensor | None) -> Tensor:
        out = TensorType(self.shape, self._host.dtype)
        if mask is not None or not self._is_slice:
            return Tensor(self._op("load", [], mask, [builtin_tensor_type(*out)]).result, *out)
        window, padded = self._window()
        if 0 in window["sizes"]:
            return filled(out, 0)
        part = movement.extract(self._host, window)
        if part.shape != padded.shape:
            missing = [whole - real for whole, real in zip(padded.shape, part.shape, strict=True)]
            part = movement.grow(part, [0] * part.rank, missing, 0)
        return movement.view(out, part, None)

    def store(self, value: Any, mask: Tensor | None) -> Tensor:
        """The host tensor afterwards."""
        tile = self._tile_of(value)
        if mask is not None or not self._is_slice:
            updated = self._op("store", [tile], mask, [self._host.value.type]).result
            return Tensor(updated, self._host.shape, self._host.dtype)
        window, padded = self._window()
        if 0 in window["sizes"]:
            return self._host
        tile = movement.view(padded, tile, None)
        if tuple(window["sizes"]) != padded.shape:
            tile = movement.extract(
                tile, {"offsets": [0] * tile.rank, "sizes": window["sizes"], "strides": [1] * tile.rank}
            )
        return movement.insert(tile, self._host, window)

    def atomic(self, name: str, value: Any, expected: Any) -> tuple[Tensor, Tensor]:
        """The host tensor afterwards, and the elements that were there before."""
        host = self._host
        kind = _ATOMIC_OPS[name][0 if host.dtype.is_float else 1 if host.dtype.is_signed else 2]
        if kind is None:
            raise UnsupportedError(f"atomic_{name} needs integers, got {host.dtype}")
        types = [host.value.type, builtin_tensor_type(self.shape, host.dtype)]
        op = self._op(
            "atomic", [self._tile_of(value), self._tile_of(expected)], None, types, kind=ir.StringAttr.get(kind)
        )
        return Tensor(op.results[0], host.shape, host.dtype), Tensor(op.results[1], self.shape, host.dtype)

    def _tile(self, block: int, length: Size) -> _Run:
        size, position = self._tiles.size(block), self._tiles.running.get(block)
        if position is None:  # a whole dimension that Helion has given a block of its own
            return _Run(0, size, size)
        self._is_slice &= position.lengths is None
        is_broadcast = length == 1 and position.limit != 1
        return _Run(0, size, size, step=0) if is_broadcast else _Run(position.begin, size, position.extent)

    def _window(self) -> tuple[dict[str, Sequence[Size]], TensorType]:
        """The part of the host tensor that is touched, and the whole tile with the same rank."""
        runs = [(run, n) for run, n in zip(self._positions, self._host.shape, strict=True) if isinstance(run, _Run)]
        sizes = [minimum(run.extent, maximum(ceildiv(length - run.begin, run.step), 0)) for run, length in runs]
        window: dict[str, Sequence[Size]] = {
            "offsets": [run.begin for run, _ in runs],
            "sizes": sizes,
            "strides": [run.step for run, _ in runs],
        }
        return window, TensorType(tuple(run.size for run, _ in runs), self._host.dtype)

    def _tile_of(self, value: Any) -> Tensor:
        tile = as_tensor(value if isinstance(value, int | float | Formula) else to_tensor(value), self._host.dtype)
        if tile.rank > len(self.shape):
            tile = tile.reshape(self.shape if tile.numel != 1 else [])
        return tile.expand(self.shape)

    def _op(
        self, name: str, tiles: Sequence[Tensor], mask: Tensor | None, types: list[ir.Type], **attributes: Any
    ) -> ir.Operation:
        with self._tiles.index_arithmetic():
            indices = self._mask_and_indices(mask)
        attributes["operandSegmentSizes"] = ir.DenseI32ArrayAttr.get([1] * (len(tiles) + 2) + [len(indices) - 1])
        operands = [active_builder.get().as_builtin(x) for x in (self._host, *tiles, *indices)]
        return ir.Operation.create(f"helion.{name}", types, operands, attributes)

    def _mask_and_indices(self, mask: Tensor | None) -> list[Tensor]:
        whole = ops.full((), True, dtypes.bool_)
        for part in (self._tiles.mask(self.shape, self._blocks), mask):
            whole = whole if part is None else whole & part.to(dtypes.bool_)
        is_cartesian = all(position.rank == 1 for position in self._positions if isinstance(position, Tensor))
        indices, taken = [], 0
        for position, span in zip(self._positions, self._spans, strict=True):
            if isinstance(position, _Run):
                index = (ops.arange(position.size) * position.step + position.begin).reshape(
                    self.shape[span.start : span.stop]
                )
            elif self._spans.count(span) == 1 or not span:
                index = position.reshape(self.shape[span.start : span.stop])
            elif is_cartesian:  # Helion crosses one-dimensional indices, where PyTorch would pair them
                taken += 1
                index = position.reshape(position.shape + (1,) * (len(span) - taken))
            else:
                index = position
            indices.append(index.to(dtypes.int64).reshape(index.shape + (1,) * (len(self.shape) - span.stop)))
        return [x.expand(self.shape) for x in (whole, *indices)]


def _slice(entry: slice, length: Size) -> _Run:
    begin, end = (entry.start, entry.stop)
    if any(isinstance(bound, Tensor | Number | torch.Tensor) for bound in (begin, end, entry.step)):
        raise UnsupportedError("the bounds of a slice cannot be tensors")
    begin = 0 if begin is None else begin + length * _is_negative(begin)
    end = length if end is None else end + length * _is_negative(end)
    step = 1 if entry.step is None else entry.step
    size = ceildiv(end - begin, step)
    return _Run(begin, size, size, step)


def _is_negative(position: Size) -> bool:
    return isinstance(position, int) and position < 0
