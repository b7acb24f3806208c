"""What makes tensors without an expression: control flow, ops that are left to upstream, and a provider's calls."""

from dataclasses import dataclass, field
from typing import Literal

from torch_mlir import ir

from confluir.codegen.graph.nodes import Node, Producer
from confluir.formula import Size, Symbol
from confluir.ir.context import nested_ops
from confluir.runtime.abi import Check


@dataclass(eq=False)
class Measure(Producer):
    """Gives `symbol` the value of a rank-0 tensor, for the rest of the body; outside any, for the rest of the call."""

    symbol: Symbol


@dataclass(eq=False)
class Require(Producer):
    """Fails the call unless `condition` is nonnegative."""

    condition: Size
    check: Check


@dataclass(eq=False)
class ProviderCall(Producer):
    """A region that a vendor's library computes, on dense row-major tensors."""

    region: int
    has_own_memory: bool
    site: int = 0


@dataclass(eq=False)
class PlainLoops(Producer):
    """An op that is left to upstream's bufferization and loop lowering."""

    op: ir.Operation
    values: list[ir.Value]  # the SSA value behind each of `inputs`
    starts: list[int | None]  # for each output, the operand that it starts as a copy of
    checked_inputs: tuple[int, ...] = ()

    def replaced_input(self, output: int) -> int | None:
        """The input that this output starts as, if the op has no other use for it, so that they can share memory."""
        if (start := self.starts[output]) is None:
            return None
        value = self.op.operands[start]
        uses = sum(operand == value for op in nested_ops(self.op) for operand in op.operands)
        return self.values.index(value) if uses == 1 else None


@dataclass(eq=False)
class Body:
    """A graph of its own, which reads outer tensors from memory."""

    nodes: list[Node]  # fused, producers first
    homes: dict[Node, Node]  # for each value that it yields, the outer tensor that receives it


@dataclass(eq=False)
class ControlFlow(Producer):
    """A loop or a branch.

    grid   runs its body for every value of `counters`, in any order and on all threads
    for    runs its body for every value of its one counter, in order
    while  runs its first body, then its second if `flag` is set, and so on
    if     runs its first body if `flag` is set (without one, if `condition` is nonnegative), else its second

    A loop reads each carried value from the first tensor of a pair in `carried`, writes the next one to the second,
    and then swaps the two. It leaves the last value in the first.
    """

    kind: Literal["grid", "for", "while", "if"]
    bodies: list[Body]
    counters: dict[Symbol, Size] = field(default_factory=dict)  # with the number of values that each takes
    carried: list[tuple[Node, Node]] = field(default_factory=list)
    aliases: dict[Node, Node] = field(default_factory=dict)  # each result of a loop, and where it is left
    condition: Size = 0
    flag: Node | None = None
