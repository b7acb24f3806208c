"""A program is a list of steps, most of which call a kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

from confluir.codegen.graph.expr import Argument, Expr, Load
from confluir.codegen.graph.nodes import Node, Producer, source_of, sources_of
from confluir.codegen.graph.producers import Measure, ProviderCall, Require
from confluir.codegen.graph.rewriting import bound_variables, rewrite
from confluir.formula import Size, Symbol, extent, loop_variable
from confluir.runtime.abi import KernelInfo

P = TypeVar("P")


@dataclass(frozen=True)
class Fused:
    """A kernel, or a part of one, made of loops and of expressions in which every load has a flat offset.

    Equal kernels share their code.
    """


@dataclass(frozen=True, eq=False)
class Nesting:
    """A kernel that runs steps of its own."""

    steps: Sequence[Step]
    uses_all_threads: bool  # for those steps; or else each of its tasks runs them alone


Kernel = Fused | Nesting | Producer


@dataclass(frozen=True)
class Step:
    kernel: Kernel
    buffers: tuple[Node, ...]
    outputs: tuple[Node, ...]
    info: KernelInfo
    sizes: tuple[Symbol, ...] = ()  # the counters and measured values that the enclosing control flow defines
    condition: Size = 0  # the kernel only runs if this is nonnegative

    @property
    def is_call(self) -> bool:
        """Measuring, requiring and calling a provider are done between kernels."""
        return not isinstance(self.kernel, Measure | Require | ProviderCall)

    @property
    def written(self) -> tuple[Node, ...]:
        """Any of its buffers, if its output has no memory of its own."""
        return self.outputs if set(self.outputs) <= set(self.buffers) else self.buffers

    def on(self, buffers: Iterable[Node]) -> Step:
        buffers = tuple(buffers)
        return self if buffers == self.buffers else replace(self, buffers=buffers)

    def walk(self) -> Iterator[Step]:
        """This step, and those inside it."""
        yield self
        for step in self.kernel.steps if isinstance(self.kernel, Nesting) else ():
            yield from step.walk()


def describe(kind: str, node: Node) -> KernelInfo:
    return KernelInfo(kind, str(list(node.shape)), node.location)


def make_step(kernel: Fused, output: Node, info: KernelInfo) -> Step:
    """Numbers the kernel's buffers and variables, so that it equals any other that does the same work."""
    exprs = list(parts(kernel, Expr))
    buffers = tuple(sources_of(*exprs))
    variables = dict.fromkeys([*parts(kernel, Symbol), *bound_variables(*exprs)])
    renamed = {old: loop_variable(extent(old), f"v{number:02}") for number, old in enumerate(variables)}
    values: dict[Symbol, Size] = {old: new.formula for old, new in renamed.items()}

    def numbered(expr: Expr) -> Expr:
        if not isinstance(expr, Load):
            return expr
        return Load(expr.dtype, Argument(buffers.index(source_of(expr))), expr.indices, expr.is_flat)

    def change(part: Any) -> Any:
        return rewrite(part, numbered, values) if isinstance(part, Expr) else renamed.get(part, part)

    read = dict.fromkeys(node.dtype.signless for node in buffers if node is not output)
    types = info.types or f"{', '.join(read)} -> {output.dtype.signless}".lstrip()
    return Step(_mapped(kernel, change), buffers, (output,), replace(info, types=types))


def substituted(item: P, values: dict[Symbol, Size]) -> P:
    """With these values in all of its expressions."""
    return _mapped(item, lambda part: rewrite(part, values=values) if isinstance(part, Expr) else part)


def parts(item: object, kind: type[P]) -> Iterator[P]:
    if isinstance(item, kind):
        yield item
    elif isinstance(item, tuple | Fused):
        for part in item if isinstance(item, tuple) else [getattr(item, field.name) for field in fields(item)]:
            yield from parts(part, kind)


def _mapped(item: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(item, tuple):
        return tuple(_mapped(part, change) for part in item)
    if isinstance(item, Fused):
        return replace(item, **{field.name: _mapped(getattr(item, field.name), change) for field in fields(item)})
    return change(item)
