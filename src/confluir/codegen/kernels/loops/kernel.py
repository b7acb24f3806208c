"""A nest of loops around one expression."""

from dataclasses import dataclass

from confluir.codegen.graph.expr import Expr, Load
from confluir.codegen.kernels.steps import Fused
from confluir.formula import Symbol


@dataclass(frozen=True)
class LoopKernel(Fused):
    loops: tuple[Symbol, ...]  # outermost first
    shared: int  # how many of the outer loops tasks may divide
    vector: Symbol | None
    destination: Load
    value: Expr
    crosswise: tuple[Expr, ...] = ()  # parts of `value` that are contiguous along the last loop but one
    stores: bool = True  # false if `value` stores itself, under a condition
    bypasses_cache: bool = False  # with its contiguous stores
