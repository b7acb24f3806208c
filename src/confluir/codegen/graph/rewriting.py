"""Rebuilds expressions, folding again whatever a change has made foldable."""

from collections.abc import Callable, Mapping
from typing import Any

from confluir.codegen.graph.expr import Expr, Indirect, Reduction, as_index, holds, index, walk
from confluir.codegen.graph.folding import apply
from confluir.formula import Atom, Size, Symbol, atoms, extent, loop_variable, recombine, substitute


def rewrite(
    root: Expr,
    change: Callable[[Expr], Expr] | None = None,
    values: Mapping[Symbol, Size] | None = None,
    expansions: Mapping[Expr, Expr] | None = None,
) -> Expr:
    """Substitute `values` for variables and `expansions` for subexpressions, then `change` each, innermost first."""
    done: dict[Expr, Expr] = {}
    replaced: dict[Atom, Size] = dict((values or {}).items())

    def formula(size: Size) -> Size:
        for atom in atoms(size):
            if isinstance(atom, Indirect) and atom not in replaced:
                replaced[atom] = as_index(visit(atom.value), atom.limit)
        return recombine(substitute(size, replaced))

    def visit(expr: Expr) -> Expr:
        while expansions and expr in expansions:
            expr = expansions[expr]
        if expr not in done:
            args, detail = tuple([visit(arg) for arg in expr.args]), expr.detail
            if expr.op in ("index", "holds"):
                result = (index if expr.op == "index" else holds)(formula(detail))
            elif expr.op in ("load", "given"):
                result = Expr(expr.op, expr.dtype, (), detail._replace(indices=tuple(map(formula, detail.indices))))
            elif expr.op == "reduce":
                renamed: Any = [replaced.get(variable, variable.formula) for variable in detail.variables]
                result = Expr("reduce", expr.dtype, args, Reduction(detail.combine, tuple(f.atom for f in renamed)))
            else:
                result = expr if args == expr.args else apply(expr.op, expr.dtype, args, detail)
            done[expr] = change(result) if change else result
        return done[expr]

    return visit(root)


def bound_variables(*roots: Expr) -> list[Symbol]:
    return [variable for expr in walk(*roots) if expr.op == "reduce" for variable in expr.detail.variables]


def instantiate(root: Expr, values: Mapping[Symbol, Size]) -> Expr:
    """A copy whose reductions have variables of their own, so that it can be nested in another."""
    fresh = {variable: loop_variable(extent(variable)).formula for variable in bound_variables(root)}
    return rewrite(root, values={**values, **fresh})
