"""Emits a reduction inside an expression: each lane on its own, or with the lanes laid along its innermost loop."""

from collections.abc import Sequence

from confluir.codegen.graph.expr import Expr, Reduce, applies
from confluir.codegen.graph.ops import Op
from confluir.codegen.graph.reductions import SUMMED_STEPS, identity
from confluir.codegen.llvm import arithmetic, storage
from confluir.codegen.llvm.builder import Value
from confluir.codegen.llvm.scope import Scope
from confluir.codegen.llvm.widths import vector_width
from confluir.formula import Symbol, estimate, extent, interval, product

_UNROLLED_STEPS = 9
_SHORTEST_VECTOR = 4


def reduce(scope: Scope, expr: Reduce) -> Value:
    return storage.rounded(_Accumulator(scope, expr).total(), expr.dtype)


def neutral_total(scope: Scope, reduction: Reduce, width: int) -> Value:
    neutral = identity(reduction.combine, reduction.dtype)
    assert neutral is not None
    return scope.code.constant(neutral.value, reduction.dtype.wide, width)


def accumulate(scope: Scope, reduction: Reduce, term: Expr, total: Value) -> Value:
    combine, dtype = reduction.combine, reduction.dtype.wide
    if combine is Op.ADDF and applies(term, Op.MULF) and term.dtype is dtype:
        return scope.value(term.args[0]).multiply_add(scope.value(term.args[1]), total)
    return arithmetic.operate(combine, dtype, total, scope.value(term))


class _Accumulator:
    def __init__(self, scope: Scope, expr: Reduce) -> None:
        self._scope, self._reduction, self._term = scope, expr, expr.term
        self._op, self._variables = expr.combine, expr.variables
        self._dtype, self._own_width = expr.dtype.wide, 0
        if scope.lanes is not None and scope.varies(expr.free):
            width = scope.lanes.width
        elif estimate(extent(self._variables[-1])) >= _SHORTEST_VECTOR:
            width = self._own_width = vector_width(extent(self._variables[-1]), self._term, scope.code.isa)
        else:
            width = 0
        self._start = neutral_total(scope, expr, width)

    def total(self) -> Value:
        total = self._over(self._scope, self._variables, self._start)
        return total.fold(self._combine) if self._own_width else total

    def _combine(self, a: Value, b: Value) -> Value:
        return arithmetic.operate(self._op, self._dtype, a, b)

    def _over(self, scope: Scope, variables: Sequence[Symbol], total: Value) -> Value:
        if not variables:
            return self._add_term(scope, total)
        scope.hoist(self._term)
        variable, code = variables[0], scope.code
        width = self._own_width if len(variables) == 1 else 0
        steps = product(map(extent, variables))
        if isinstance(steps, int) and steps <= _UNROLLED_STEPS and not self._own_width:
            for position in range(int(extent(variable))):
                total = self._over(scope.inner({variable: code.word(position)}), variables[1:], total)
            return total

        def run(start: Value, span: tuple[Value, Value] | None = None) -> Value:
            return scope.each(
                variable, lambda at, so_far: [self._over(at, variables[1:], so_far)], [start], width=width, span=span
            )[0]

        block = SUMMED_STEPS * max(width, 1)
        if self._op is not Op.ADDF or interval(steps)[1] <= SUMMED_STEPS * max(self._own_width, 1):
            return run(total)
        if interval(extent(variable))[1] <= block:
            return total + run(self._start)
        end = scope.size(extent(variable))
        blocks = code.loop(
            0,
            end,
            block,
            lambda at, so_far: [so_far + run(self._start, (at, (at + block).minimum(end)))],
            [self._start],
        )
        return total + blocks[0]

    def _add_term(self, scope: Scope, total: Value) -> Value:
        updated = accumulate(scope, self._reduction, self._term, total)
        mask = scope.lanes.mask if self._own_width and scope.lanes else None
        return updated if mask is None else mask.select(updated, total)
