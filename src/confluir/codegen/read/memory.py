"""Reads accesses to the caller's own memory: strided buffers that a kernel loads from and stores to in place."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from torch_mlir import ir

from confluir.codegen.graph import expr
from confluir.codegen.graph.expr import Expr
from confluir.codegen.graph.nodes import Node, define
from confluir.formula import Size, delinearize, linearize, maximum

if TYPE_CHECKING:
    from confluir.codegen.read.function import Reader

Index = tuple[Size, ...]


@dataclass(frozen=True)
class Buffer:
    """A window on an argument."""

    node: Node
    is_read_only: bool  # through any argument, so that loading from it can be put off
    shape: Index
    offsets: Index
    steps: Index

    @staticmethod
    def whole(node: Node, is_read_only: bool) -> Buffer:
        return Buffer(node, is_read_only, node.shape, (0,) * len(node.shape), (1,) * len(node.shape))

    def at(self, index: Sequence[Size]) -> Expr:
        return self.node.load([o + i * s for o, i, s in zip(self.offsets, index, self.steps, strict=True)])


class MemoryReader:
    """Has a method for each op, named after it."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    def knows(self, op: ir.Operation) -> bool:
        return hasattr(self, _method_name(op))

    def read(self, op: ir.Operation) -> None:
        result = getattr(self, _method_name(op))(op, *(self._reader.values[value] for value in op.operands))
        results = result if isinstance(result, list) else [result]
        self._reader.values.update(zip(op.results, results, strict=False))

    def insert(self, op: ir.Operation) -> None:
        """A `tensor.insert_slice` into what a loop carries and never reads, which can be done in place."""
        source, whole, *dynamic = (self._reader.values[value] for value in op.operands)
        part = self._memref_subview(op, whole, *dynamic)

        def element(i: Index) -> Expr:
            return _stored(source.at(delinearize(linearize(i, part.shape), source.shape)), part.at(i))

        self._store(define(part.shape, self._reader.where, element))
        self._reader.values[op.result] = whole

    def _memref_cast(self, _: ir.Operation, buffer: Buffer) -> Buffer:
        return buffer

    def _memref_dim(self, _: ir.Operation, buffer: Buffer, dim: Expr) -> Expr:
        return expr.index(buffer.shape[dim.detail])

    def _memref_subview(self, op: ir.Operation, buffer: Buffer, *dynamic: Expr) -> Buffer:
        given = iter(dynamic)
        offsets, sizes, steps = (
            [self._reader.size(next(given)) if ir.ShapedType.is_dynamic_size(n) else n for n in op.attributes[name]]
            for name in ("static_offsets", "static_sizes", "static_strides")
        )
        for offset, size, step, limit in zip(offsets, sizes, steps, buffer.shape, strict=True):
            for margin in (offset, limit - 1 - offset - (size - 1) * step):
                self._reader.require(maximum(margin, -size), "a slice to lie within its tensor")
        moved = [own + offset * step for own, offset, step in zip(buffer.offsets, offsets, buffer.steps, strict=True)]
        scaled = [own * step for own, step in zip(buffer.steps, steps, strict=True)]
        return replace(buffer, shape=tuple(sizes), offsets=tuple(moved), steps=tuple(scaled))

    def _bufferization_to_tensor(self, _: ir.Operation, buffer: Buffer) -> Node:
        return self._loaded(buffer, define(buffer.shape, self._reader.where, buffer.at))

    def _bufferization_materialize_in_destination(self, _: ir.Operation, source: Node, buffer: Buffer) -> None:
        self._store(define(buffer.shape, self._reader.where, lambda i: _stored(source.at(i), buffer.at(i))))

    def _helion_load(self, _: ir.Operation, buffer: Buffer, mask: Node, *indices: Node) -> Node:
        def element(i: Index) -> Expr:
            return _guarded(buffer, mask, indices, i, lambda place: place)

        return self._loaded(buffer, define(mask.shape, self._reader.where, element))

    def _helion_store(self, _: ir.Operation, buffer: Buffer, value: Node, mask: Node, *indices: Node) -> Buffer:
        def element(i: Index) -> Expr:
            return _guarded(buffer, mask, indices, i, lambda place: _stored(value.at(i), place))

        self._store(define(mask.shape, self._reader.where, element))
        return buffer

    def _helion_atomic(
        self, op: ir.Operation, buffer: Buffer, value: Node, expected: Node, mask: Node, *indices: Node
    ) -> list[Any]:
        def update(i: Index, place: Expr) -> Expr:
            # The last operand ties it to every loop, so that it is never hoisted out of one.
            operands = place, value.at(i), expected.at(i), expr.index(sum(i))
            return Expr("atomic", place.dtype, operands, op.attributes["kind"].value)

        previous = define(
            mask.shape, self._reader.where, lambda i: _guarded(buffer, mask, indices, i, lambda p: update(i, p))
        )
        previous.pinned = True
        self._reader.effects.append(previous)
        return [buffer, previous]

    def _loaded(self, buffer: Buffer, node: Node) -> Node:
        """What a later store could change has to be read now."""
        node.pinned = not buffer.is_read_only
        return node

    def _store(self, node: Node) -> None:
        node.pinned = node.is_store = True
        self._reader.effects.append(node)


def _guarded(buffer: Buffer, mask: Node, indices: Sequence[Node], i: Index, access: Any) -> Expr:
    """The access where the mask is set and the index lies inside the buffer, and zero elsewhere."""
    position = [expr.as_index(index.at(i), None) for index in indices]
    inside = mask.at(i)
    for entry, size in zip(position, buffer.shape, strict=True):
        inside = expr.both(expr.both(inside, expr.holds(entry)), expr.holds(size - 1 - entry))
    return expr.when(inside, access(buffer.at(position)), expr.constant(0, buffer.node.dtype))


def _stored(value: Expr, place: Expr) -> Expr:
    return Expr("kept", value.dtype, (value, place))


def _method_name(op: ir.Operation) -> str:
    return "_" + op.name.replace(".", "_")
