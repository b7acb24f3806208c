"""Reads loops and branches over tensors, whose bodies get the same fusion and emitters as a whole function."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch_mlir import ir

from confluir import dtypes
from confluir.codegen.graph import expr
from confluir.codegen.graph.expr import Expr
from confluir.codegen.graph.folding import as_condition
from confluir.codegen.graph.fusion import fuse
from confluir.codegen.graph.nodes import Node, Producer, as_node, define, next_serial, pinned_copy
from confluir.codegen.graph.producers import Body, Measure, Region
from confluir.codegen.read.memory import Buffer
from confluir.codegen.read.scalars import evaluate_map
from confluir.errors import UnsupportedError
from confluir.formula import UNBOUNDED, Size, Symbol, ceildiv, minimum, row_major_strides
from confluir.ir.context import count_uses
from confluir.ir.helion_dialects import PARALLEL

if TYPE_CHECKING:
    from confluir.codegen.read.function import Reader

CONTROL_OPS = ("affine.for", "scf.for", "scf.if", "scf.while")


class ControlReader:
    def __init__(self, reader: Reader) -> None:
        self._reader, self._values = reader, reader.values
        self._names = (f"_n{number}" for number in itertools.count())

    def read(self, op: ir.Operation) -> None:
        {"scf.if": self._branch, "scf.while": self._while}.get(op.name, self._loop)(op)

    def measure(self, value: Expr) -> Size:
        """An integer as a formula; if it depends on data, as a new symbol."""
        if (size := expr.as_formula(value)) is not None:
            return size
        name = Symbol(next(self._names), UNBOUNDED)
        self.add(Measure([pinned_copy(as_node(value, self._reader.where))], [], name))
        return name.formula

    def add(self, producer: Producer, results: Sequence[Node] = ()) -> None:
        """Every producer gets an output that nothing reads, which holds its place in the order of the nodes."""
        producer.outputs = [Node((), dtypes.int8, self._reader.where, strides=()), *results]
        for node in producer.outputs:
            node.producer = producer
        self._reader.effects.append(producer.outputs[0])

    def _loop(self, op: ir.Operation) -> None:
        nest = [op]
        while PARALLEL in op.attributes and _is_parallel(inner := next(iter(_block(nest[-1]))).operation):
            nest.append(inner)
        counters = {}
        for loop in nest:
            start, end, step = self._bounds(loop)
            count = ceildiv(end - start, step)
            counter = Symbol(next(self._names), 0, count - 1)
            counters[counter] = count
            self._values[_block(loop).arguments[0]] = expr.index(start + step * (0 if count == 1 else counter.formula))
            starts = list(loop.operands)[len(loop.operands) - len(loop.results) :]
            carried = self._carry(starts, list(_block(loop).arguments)[1:], _block(loop))
        if PARALLEL in op.attributes and any(carried):
            raise UnsupportedError("a parallel loop cannot carry a tensor")
        body = self._body(_block(nest[-1]), lambda yielded: _homes(yielded, carried))
        self._finish(
            op,
            Region([], [], "grid" if PARALLEL in op.attributes else "for", [body], counters),
            carried,
            range(len(carried)),
        )

    def _while(self, op: ir.Operation) -> None:
        test, step = _block(op), _block(op, 1)
        own, passed = list(test.arguments), list(_terminator(test).operands)[1:]
        if not all(value in own for value in passed):
            raise UnsupportedError("the condition of a while loop can only pass on its own arguments")
        # An argument that the test reads, or that it does not pass on, is not one that the step merely fills.
        stand_ins = [step.arguments[passed.index(x)] if x in passed and count_uses(x) == 1 else x for x in own]
        carried = self._carry(list(op.operands), stand_ins, step)
        self._values.update(zip(own, [self._values[value] for value in stand_ins], strict=True))
        self._values.update(zip(step.arguments, [self._values[value] for value in passed], strict=True))
        flag = Node((), dtypes.bool_, self._reader.where, strides=())
        bodies = [self._body(test, lambda yielded: [(yielded[0], flag)])]
        bodies.append(self._body(step, lambda yielded: _homes(yielded, carried)))
        self._finish(op, Region([], [], "while", bodies, flag=flag), carried, [own.index(x) for x in passed])

    def _branch(self, op: ir.Operation) -> None:
        test = self._values[op.operands[0]]
        condition = as_condition(test)
        flag = pinned_copy(as_node(test, self._reader.where)) if condition is None else None
        results: list[Any] = []

        def homes(yielded: list[Any]) -> list[tuple[Any, Node]]:
            results[:] = results or [_storage_like(x) if isinstance(x, Node) else x for x in yielded]
            return [(x, home) for x, home in zip(yielded, results, strict=True) if isinstance(home, Node)]

        blocks = [region.blocks[0] for region in op.regions if len(region.blocks)]
        bodies = [self._body(block, homes) for block in blocks]
        if any(isinstance(result, Expr) for result in results):
            raise UnsupportedError("a branch over tensors cannot yield a scalar")
        region = Region(
            [flag] if flag else [], [], "if", bodies, condition=0 if condition is None else condition, flag=flag
        )
        self._add_region(region, [result for result in results if isinstance(result, Node)])
        self._values.update(zip(op.results, results, strict=True))

    def _bounds(self, loop: ir.Operation) -> tuple[Size, Size, Size]:
        if loop.name == "scf.for":
            start, end, step = (self.measure(self._values[value]) for value in list(loop.operands)[:3])
            return start, end, step
        lower, upper = (loop.attributes[name].value for name in ("lowerBoundMap", "upperBoundMap"))
        operands = [
            self.measure(self._values[value]) for value in list(loop.operands)[: lower.n_inputs + upper.n_inputs]
        ]
        (start,), (end, *others) = evaluate_map(lower, operands), evaluate_map(upper, operands[lower.n_inputs :])
        for other in others:
            end = minimum(end, other)
        return start, end, loop.attributes["step"].value

    def _carry(
        self, starts: Sequence[ir.Value], arguments: Sequence[ir.Value], body: ir.Block
    ) -> list[tuple[Node, Node] | None]:
        """Two buffers for each carried tensor, or one twice if it is only filled in; a memref passes through."""
        pairs: list[tuple[Node, Node] | None] = []
        for start, argument, following in zip(starts, arguments, _terminator(body).operands, strict=True):
            value = self._values[argument] = self._values[start]
            if isinstance(value, Expr):
                raise UnsupportedError("a loop over tensors cannot carry a scalar")
            if not isinstance(value, Node):
                pairs.append(None)
                continue
            value = pinned_copy(value)
            value.strides = row_major_strides(value.shape)
            is_filled = _only_fills(following, argument)
            pairs.append((value, value if is_filled else _storage_like(value)))
            self._values[argument] = Buffer.whole(value, is_read_only=False) if is_filled else value
        return pairs

    def _body(self, block: ir.Block, homes_of: Callable[[list[Any]], list[tuple[Any, Node]]]) -> Body:
        floor = next_serial()
        effects, homes = self._reader.nested(block), {}
        for value, home in homes_of([self._values[value] for value in _terminator(block).operands]):
            source = as_node(value, self._reader.where)
            if source.shape != home.shape:
                raise UnsupportedError(f"a tensor changes its shape from {list(home.shape)} to {list(source.shape)}")
            result = define(home.shape, source.location, source.at)
            result.strides, homes[result] = home.strides, home
        return Body(fuse([*effects, *homes], floor), homes)

    def _finish(
        self, op: ir.Operation, region: Region, carried: Sequence[tuple[Node, Node] | None], returned: Sequence[int]
    ) -> None:
        region.carried = [pair for pair in carried if pair and pair[0] is not pair[1]]
        region.inputs = [pair[0] for pair in carried if pair]
        starts = list(op.operands)[len(op.operands) - len(carried) :]
        for result, number in zip(op.results, returned, strict=True):
            pair = carried[number]
            self._values[result] = _storage_like(pair[0]) if pair else self._values[starts[number]]
            region.aliases.update({self._values[result]: pair[0]} if pair else {})
        spares = [spare for _, spare in region.carried] + [region.flag] * (region.flag is not None)
        self._add_region(region, [*filter(None, spares), *region.aliases])

    def _add_region(self, region: Region, results: Sequence[Node]) -> None:
        inside = {node for body in region.bodies for node in body.nodes}
        captured = [source for body in region.bodies for node in body.nodes for source in node.sources]
        region.inputs = list(dict.fromkeys([*region.inputs, *(node for node in captured if node not in inside)]))
        self.add(region, results)
        for node in results:
            node.serial = next_serial()  # some had to exist before the body that fills them


def _homes(yielded: Sequence[Any], carried: Sequence[tuple[Node, Node] | None]) -> list[tuple[Any, Node]]:
    return [(value, pair[1]) for value, pair in zip(yielded, carried, strict=True) if pair and pair[0] is not pair[1]]


def _only_fills(following: ir.Value, argument: ir.Value) -> bool:
    """Whether `following` is `argument` with a slice replaced, and nothing else uses either."""
    is_insertion = isinstance(following, ir.OpResult) and following.owner.operation.name == "tensor.insert_slice"
    return (
        is_insertion and following.owner.operands[1] == argument and count_uses(argument) == count_uses(following) == 1
    )


def _storage_like(node: Node) -> Node:
    return Node(node.shape, node.dtype, node.location, strides=row_major_strides(node.shape))


def _is_parallel(op: ir.Operation) -> bool:
    """Whether `op` is a parallel loop, and all that its block holds."""
    return op.name in CONTROL_OPS and PARALLEL in op.attributes and len(op.block.operations) == 2


def _block(op: ir.Operation, region: int = 0) -> ir.Block:
    return op.regions[region].blocks[0]


def _terminator(block: ir.Block) -> ir.Operation:
    return block.operations[len(block.operations) - 1].operation
