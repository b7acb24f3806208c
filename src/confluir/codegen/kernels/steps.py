"""What the emitters take: loops and expressions in which every load has a flat offset."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from confluir.codegen.graph.expr import Expr, loads
from confluir.codegen.graph.nodes import Node, Producer, ProviderCall
from confluir.codegen.graph.producers import Measure, Region, Require
from confluir.codegen.graph.rewriting import bound_variables, rewrite
from confluir.formula import Size, Symbol, extent, loop_variable
from confluir.runtime.abi import KernelInfo

if TYPE_CHECKING:
    from confluir.codegen.kernels.winograd.match import Squares


@dataclass(frozen=True)
class LoopKernel:
    loops: tuple[Symbol, ...]  # outermost first
    shared: int  # how many of the outer loops tasks may divide
    vector: Symbol | None
    destination: Expr
    value: Expr
    crosswise: tuple[Expr, ...] = ()  # parts of `value` that are contiguous along the last loop but one
    stores: bool = True  # false if `value` stores itself, under a condition
    streams: bool = False  # whether its contiguous stores bypass the cache


@dataclass(frozen=True)
class Product:
    """The sum over `depth` of `left` times a panel of packed columns, which is laid out as [depth..., columns]."""

    depth: tuple[Symbol, ...]
    column: Symbol
    vectors: int  # per panel
    left: Expr
    panels: Expr  # the first element of this batch's first panel


@dataclass(frozen=True)
class ContractionKernel:
    batch: Symbol
    row: Symbol
    product: Product
    destination: Expr
    epilogue: Expr


@dataclass(frozen=True)
class AttentionKernel:
    mix: ContractionKernel  # its left operand is the weights, which stay in scratch memory
    scores: Product
    score: Expr
    shift: Expr
    scale: Expr
    clears_nan: bool


@dataclass(frozen=True)
class WinogradKernel:
    direct: ContractionKernel  # for its epilogue, and for the squares in which a value is not finite
    squares: "Squares"
    panels: Expr  # the transformed weights, as [panel, point, channel, column]


@dataclass(frozen=True, eq=False)
class ScheduledBody:
    steps: "Sequence[Step]"
    offsets: Mapping[Node, Size]  # of its own tensors


@dataclass(frozen=True, eq=False)
class RegionKernel:
    region: Region
    buffers: tuple[Node, ...]
    bodies: tuple[ScheduledBody, ...]
    arena_bytes: Size
    own_symbols: frozenset[Symbol]
    leads: bool  # whether it hands its kernels to all threads; its tensors then lie in its last buffer


FusedKernel = LoopKernel | ContractionKernel | AttentionKernel | WinogradKernel
Kernel = FusedKernel | RegionKernel | Producer


class Argument(NamedTuple):
    """Stands for a buffer, so that kernels that differ only in their buffers are equal and share their code."""

    position: int


@dataclass(frozen=True)
class Step:
    kernel: Kernel
    buffers: tuple[Node, ...]
    outputs: tuple[Node, ...]
    info: KernelInfo
    sizes: tuple[Symbol, ...] = ()  # the counters and measured values that the enclosing regions define

    @property
    def is_call(self) -> bool:
        """Measuring, requiring and calling a provider are done between kernels."""
        return not isinstance(self.kernel, Measure | Require | ProviderCall)

    def walk(self) -> Iterator["Step"]:
        """This step, and those inside it."""
        yield self
        for body in self.kernel.bodies if isinstance(self.kernel, RegionKernel) else ():
            for step in body.steps:
                yield from step.walk()


def make_step(kernel: FusedKernel, output: Node, info: KernelInfo) -> Step:
    exprs = list(parts(kernel, Expr))
    buffers = tuple(dict.fromkeys(load.detail.buffer for load in loads(*exprs)))
    variables = dict.fromkeys([*parts(kernel, Symbol), *bound_variables(*exprs)])
    renamed = {old: loop_variable(extent(old), f"v{number:02}") for number, old in enumerate(variables)}
    values: dict[Symbol, Size] = {old: new.formula for old, new in renamed.items()}

    def anonymous(expr: Expr) -> Expr:
        if expr.op != "load":
            return expr
        return Expr("load", expr.dtype, detail=expr.detail._replace(buffer=Argument(buffers.index(expr.detail.buffer))))

    def change(part: Any) -> Any:
        return rewrite(part, anonymous, values) if isinstance(part, Expr) else renamed.get(part, part)

    return Step(_mapped(kernel, change), buffers, (output,), info)


def parts(item: Any, kind: type) -> Iterator[Any]:
    if isinstance(item, kind):
        yield item
    elif isinstance(item, tuple) or is_dataclass(item):
        for part in item if isinstance(item, tuple) else [getattr(item, field.name) for field in fields(item)]:
            yield from parts(part, kind)


def _mapped(item: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(item, tuple):
        return tuple(_mapped(part, change) for part in item)
    if is_dataclass(item) and not isinstance(item, type):
        return replace(item, **{field.name: _mapped(getattr(item, field.name), change) for field in fields(item)})
    return change(item)
