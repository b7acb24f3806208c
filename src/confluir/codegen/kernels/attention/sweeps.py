"""Breaks a function of a whole row into sweeps along it, each of which leaves in the row what the later ones need."""

import math
from dataclasses import replace

from torch_mlir.dialects.arith import CmpFPredicate

from confluir.codegen.graph.contractions import SUM
from confluir.codegen.graph.expr import (
    Apply,
    Checked,
    Compare,
    Constant,
    Expr,
    Given,
    Opaque,
    Reduce,
    When,
    applies,
    contains,
    find,
)
from confluir.codegen.graph.folding import apply, constant
from confluir.codegen.graph.ops import Op
from confluir.codegen.graph.rewriting import rewrite
from confluir.codegen.kernels.attention.kernel import ROW, Sweep, Weighting, factor, statistic
from confluir.dtypes import float32
from confluir.formula import Symbol


def as_sweeps(weight: Expr, epilogue: Expr, position: Symbol) -> tuple[Weighting, Expr]:
    """Both are functions of the row and of reductions along it. Also returns what is left of the epilogue."""
    dtype, sweeps = weight.dtype, list[Sweep]()
    in_epilogue = [part for part in find(Reduce, epilogue) if _reads_row(part)]
    wanted = [weight, *in_epilogue]
    while ready := [part for part in find(Reduce, *wanted) if _is_innermost_statistic(part)]:
        term, result = ready[0].term, Given(ready[0].dtype, statistic(len(sweeps)), ())
        wanted = [rewrite(part, expansions={ready[0]: result}) for part in wanted]
        without_term = [rewrite(part, expansions={term: Given(term.dtype, "term", ())}) for part in wanted]
        replaces_row = term.dtype.wide is dtype and not any(map(_reads_row, without_term))
        if replaces_row and term is not (row := Given(term.dtype, ROW, (position.formula,))):
            wanted = [_with_row_for(term, row, part) for part in wanted]
        sweeps.append(Sweep(term, ready[0].combine, replaces_row))

    weight, *factors = wanted
    changes: dict[Expr, Expr] = {part: Given(part.dtype, factor(n), ()) for n, part in enumerate(in_epilogue)}
    epilogue = rewrite(epilogue, expansions=changes)
    if is_softmax := _starts_with_softmax(sweeps):
        if dtype is float32:
            sweeps[1] = replace(sweeps[1], value=Apply(dtype, Op.EXP_OF_NONPOSITIVE, sweeps[1].value.args))
        # The exponentials are at most 1, so their sums cannot overflow by being scaled afterwards.
        weight, scale = _factored(weight, position)
        epilogue = _with_scaled_sum(epilogue, Given(dtype, factor(len(factors)), ()))
        factors.append(scale)
    if not (isinstance(weight, Given) and weight.name == ROW):
        sweeps.append(Sweep(weight, None, replaces_row=True))
    return Weighting(tuple(sweeps), tuple(factors), is_softmax), epilogue


def hiding_condition(weighting: Weighting) -> tuple[Expr, bool] | None:
    """A condition, and the value of it for which a key's weight is zero whatever its product."""
    if not weighting.is_softmax or len(weighting.sweeps) > 2:
        return None
    score = weighting.sweeps[0].value
    hidden = constant(-math.inf, score.dtype)
    if not (isinstance(score, When) or applies(score, Op.SELECT)) or hidden not in score.args[1:]:
        return None
    return (
        None if contains(score.args[0], Given) or contains(score, Checked) else (score.args[0], score.args[1] is hidden)
    )


def _reads_row(value: Expr) -> bool:
    return any(part.name == ROW for part in find(Given, value))


def _is_innermost_statistic(reduction: Reduce) -> bool:
    return _reads_row(reduction) and not any(map(_reads_row, find(Reduce, reduction.term)))


def _with_row_for(term: Expr, row: Given, value: Expr) -> Expr:
    """In two steps, since `term` may itself contain `row`."""
    marker = Given(term.dtype, "term", row.indices)
    return rewrite(rewrite(value, expansions={term: marker}), expansions={marker: row})


def _with_scaled_sum(epilogue: Expr, scale: Given) -> Expr:
    def scaled(part: Expr) -> Expr:
        is_sum = isinstance(part, Given) and part.name == SUM
        return apply(Op.MULF, part.dtype, part, scale) if is_sum else part

    return rewrite(epilogue, scaled)


def _starts_with_softmax(sweeps: list[Sweep]) -> bool:
    match sweeps:
        case [
            Sweep(combine=Op.MAXIMUMF | Op.MAXNUMF, replaces_row=True),
            Sweep(Apply(op=Op.EXP, operands=(Apply(op=Op.SUBF, operands=(Given() as score, shift)),)), Op.ADDF, True),
            *_,
        ]:
            return score.name == ROW and score.dtype.wide is score.dtype and _is_peak(shift)
    return False


def _is_peak(shift: Expr) -> bool:
    """Whether no score exceeds it: it is the largest, or else the row is masked out whole."""
    peak = Given(shift.dtype, statistic(0), ())
    match shift:
        case Apply(op=Op.SELECT, operands=(Compare() as test, if_true, if_false)):
            chosen = {CmpFPredicate.UNE: (if_true, if_false), CmpFPredicate.OEQ: (if_false, if_true)}
            tests_mask = test.args == (peak, constant(-math.inf, peak.dtype)) and test.predicate in chosen
            unmasked, masked = chosen[test.predicate] if tests_mask else (None, None)
            return unmasked is peak and isinstance(masked, Constant) and math.isfinite(masked.value)
    return shift is peak


def _factored(weight: Expr, position: Symbol) -> tuple[Expr, Expr]:
    """The part of a product that changes from key to key, and the part that does not."""
    if isinstance(weight, Opaque):
        return _factored(weight.value, position)
    one = constant(1, weight.dtype)
    if applies(weight, Op.MULF, Op.DIVF):
        for varying, fixed in (weight.args, weight.args[::-1])[: 1 + (weight.op is Op.MULF)]:
            if position not in fixed.free:
                rest, scale = _factored(varying, position)
                is_alone = scale is one and weight.op is Op.MULF
                return rest, fixed if is_alone else apply(weight.op, weight.dtype, scale, fixed)
    return weight, one
