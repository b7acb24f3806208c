"""What makes tensors without an expression: control flow, ops whose steps have an order, and a provider's calls."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple

from torch_mlir import ir

from confluir.codegen.graph.expr import Constant, Expr
from confluir.codegen.graph.nodes import Node, Producer
from confluir.codegen.graph.ops import Op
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
class EarlierBlocks(Producer):
    """All but the last of a run of blocks, which take the first input to the output. The last one's nodes follow."""

    # For each block, what it has in place of those of the last.
    arguments: list[dict[Node, Node]]
    locations: list[dict[str, str]]


@dataclass(eq=False)
class EndOfBlock(Producer):
    """Follows the nodes of that last block. Its input is what the block gives."""


class NotRepeatable(Exception):
    """The steps of one block will not do for the others, so each has to be read."""


class Operand(NamedTuple):
    """The element of a node that one step of some loops reads."""

    node: Node
    at: tuple[Size, ...]


@dataclass(eq=False)
class Ordered(Producer):
    """It has one output. Its inputs were made for it alone, so its kernel may compute them and never store them."""


@dataclass(eq=False)
class Scan(Ordered):
    """Along `dim`, a total starts as `first` and takes one `step` for each element of the input."""

    SO_FAR: ClassVar[str] = "so far"
    TERM: ClassVar[str] = "term"
    TOTAL: ClassVar[str] = "total"

    dim: int
    first: Constant
    step: Expr  # of the `Given`s SO_FAR and TERM
    result: Expr  # of TOTAL, which is that step's value


@dataclass(eq=False)
class Sort(Ordered):
    """The places of the input's integers along its last dimension, in rising order. Equal ones keep theirs."""


@dataclass(eq=False)
class Segments(Ordered):
    """Combines the rows of the first input from each border, in the second, up to the next."""

    combine: Op


@dataclass(eq=False)
class Fourier(Ordered):
    """`confluir.fourier`, of `lowering/linalg/kernel_calls.py`. The inputs are its parts, then its two tables."""

    dim: int
    length: Size
    sign: int


@dataclass(eq=False)
class Elimination(Ordered):
    """`confluir.eliminate`, of the same file."""

    method: str


@dataclass(eq=False)
class Scatter(Ordered):
    """The output starts as the first input. Each step of the loops then updates one element, in order."""

    loops: tuple[Symbol, ...]
    places: tuple[Size | Operand, ...]  # the element's index in each dimension
    terms: Operand
    combine: Op | None  # of the element and the term, unless the term replaces it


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
