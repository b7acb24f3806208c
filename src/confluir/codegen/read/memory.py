"""Reads accesses to the caller's own memory: strided buffers that a kernel loads from and stores to in place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch_mlir import ir

from confluir.codegen.graph import folding
from confluir.codegen.graph.expr import Atomic, Constant, Expr, Load, Store
from confluir.codegen.graph.nodes import Node, define
from confluir.codegen.graph.ops import Op
from confluir.codegen.read.state import Reading
from confluir.formula import Size, delinearize, linearize, maximum

Index = tuple[Size, ...]


@dataclass(frozen=True)
class Window:
    """A strided part of an argument."""

    node: Node
    is_read_only: bool  # through any argument, so that loading from it can be put off
    shape: Index
    offsets: Index
    steps: Index

    @staticmethod
    def whole(node: Node, is_read_only: bool) -> Window:
        return Window(node, is_read_only, node.shape, (0,) * len(node.shape), (1,) * len(node.shape))

    def at(self, index: Sequence[Size]) -> Load:
        return self.node.load([o + i * s for o, i, s in zip(self.offsets, index, self.steps, strict=True)])


class MemoryReader:
    """Has a method for each op, named after it."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading

    def read(self, op: ir.Operation) -> bool:
        """Whether `op` is such an access."""
        method = getattr(self, "_" + op.name.replace(".", "_"), None)
        if method is None or not any(isinstance(operand, Window) for operand in self._reading.operands(op)):
            return False
        result = method(op, *self._reading.operands(op))
        self._reading.values.update(zip(op.results, result if isinstance(result, list) else [result], strict=False))
        return True

    def _tensor_insert_slice(self, op: ir.Operation, source: Node, whole: Window, *dynamic: Expr) -> Window:
        """Into what a loop carries and never reads, so it can be done in place."""
        part = self._memref_subview(op, whole, *dynamic)

        def element(i: Index) -> Expr:
            return _stored(source.at(delinearize(linearize(i, part.shape), source.shape)), part.at(i))

        self._store(define(part.shape, self._reading.where, element))
        return whole

    def _memref_cast(self, _: ir.Operation, window: Window) -> Window:
        return window

    def _memref_dim(self, _: ir.Operation, window: Window, dim: Constant) -> Expr:
        return folding.index(window.shape[int(dim.value)])

    def _memref_subview(self, op: ir.Operation, window: Window, *dynamic: Expr) -> Window:
        given = iter(dynamic)
        offsets, sizes, steps = (
            [self._reading.size(next(given)) if ir.ShapedType.is_dynamic_size(n) else n for n in op.attributes[name]]
            for name in ("static_offsets", "static_sizes", "static_strides")
        )
        for offset, size, step, limit in zip(offsets, sizes, steps, window.shape, strict=True):
            for margin in (offset, limit - 1 - offset - (size - 1) * step):
                self._reading.require(maximum(margin, -size), "a slice to lie within its tensor")
        moved = [own + offset * step for own, offset, step in zip(window.offsets, offsets, window.steps, strict=True)]
        scaled = [own * step for own, step in zip(window.steps, steps, strict=True)]
        return replace(window, shape=tuple(sizes), offsets=tuple(moved), steps=tuple(scaled))

    def _bufferization_to_tensor(self, _: ir.Operation, window: Window) -> Node:
        return self._loaded(window, define(window.shape, self._reading.where, window.at))

    def _bufferization_materialize_in_destination(self, _: ir.Operation, source: Node, window: Window) -> None:
        self._store(define(window.shape, self._reading.where, lambda i: _stored(source.at(i), window.at(i))))

    def _helion_load(self, _: ir.Operation, window: Window, mask: Node, *indices: Node) -> Node:
        def element(i: Index) -> Expr:
            return _guarded(window, mask, indices, i, lambda place: place)

        return self._loaded(window, define(mask.shape, self._reading.where, element))

    def _helion_store(self, _: ir.Operation, window: Window, value: Node, mask: Node, *indices: Node) -> Window:
        def element(i: Index) -> Expr:
            return _guarded(window, mask, indices, i, lambda place: _stored(value.at(i), place))

        self._store(define(mask.shape, self._reading.where, element))
        return window

    def _helion_atomic(
        self, op: ir.Operation, window: Window, value: Node, expected: Node, mask: Node, *indices: Node
    ) -> list[Any]:
        def update(i: Index, place: Load) -> Expr:
            kind = op.attributes["kind"].value
            how = kind if kind in ("xchg", "cas") else Op(f"arith.{kind}")
            return Atomic(place.dtype, how, place, value.at(i), expected.at(i), folding.index(sum(i)))

        previous = define(
            mask.shape, self._reading.where, lambda i: _guarded(window, mask, indices, i, lambda p: update(i, p))
        )
        previous.pinned = True
        self._reading.effects.append(previous)
        return [window, previous]

    def _loaded(self, window: Window, node: Node) -> Node:
        """What a later store could change has to be read now."""
        node.pinned = not window.is_read_only
        return node

    def _store(self, node: Node) -> None:
        node.pinned = node.is_store = True
        self._reading.effects.append(node)


def _guarded(window: Window, mask: Node, indices: Sequence[Node], i: Index, access: Callable[[Load], Expr]) -> Expr:
    """The access where the mask is set and the index lies inside the window, and zero elsewhere."""
    position = [folding.as_index(index.at(i), None) for index in indices]
    inside = folding.both(mask.at(i), folding.within(position, window.shape))
    return folding.when(inside, access(window.at(position)), folding.constant(0, window.node.dtype))


def _stored(value: Expr, place: Load) -> Expr:
    return Store(value.dtype, value, place)
