"""A product of packed panels, and what is done with its sums."""

from dataclasses import dataclass

from confluir.codegen.graph.expr import Expr, Load
from confluir.codegen.isa import Dot
from confluir.codegen.kernels.steps import Fused
from confluir.dtypes import DType
from confluir.formula import Size, Symbol, ceildiv, extent, product


@dataclass(frozen=True)
class Panels(Fused):
    """A packed right operand, laid out as [panel, step..., column, neighbour], with `dot.depth` neighbours."""

    first: Load  # the first element of this batch's first panel
    stored: DType  # which may be narrower than `dot.right`
    dot: Dot
    vectors: int  # how many of the instruction's right inputs make up the width of a panel

    @property
    def width(self) -> int:
        return self.vectors * self.dot.columns

    @property
    def step_length(self) -> int:
        return self.width * self.dot.depth

    @property
    def step_bytes(self) -> int:
        return self.step_length * self.stored.itemsize


@dataclass(frozen=True)
class Product(Fused):
    """The sum over `depth` of `left` times a panel. Each step takes `dot.depth` neighbours, from `left` on."""

    depth: tuple[Symbol, ...]
    column: Symbol
    left: Load | None  # None if the kernel has it in its scratch memory
    panels: Panels

    @property
    def steps(self) -> Size:
        return product(map(extent, self.depth))

    @property
    def panel_count(self) -> Size:
        return ceildiv(extent(self.column), self.panels.width)

    @property
    def sum_type(self) -> DType:
        return self.panels.dot.sum


@dataclass(frozen=True)
class ContractionKernel(Fused):
    batch: Symbol
    row: Symbol
    product: Product
    destination: Load
    epilogue: Expr
