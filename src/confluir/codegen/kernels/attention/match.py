"""Raises a contraction, a softmax and another contraction to one kernel that never stores the scores."""

import math
from dataclasses import dataclass

from torch_mlir.dialects.arith import CmpFPredicate

from confluir.codegen.graph.contractions import Contraction
from confluir.codegen.graph.expr import Expr, Given, constant, loads, walk
from confluir.codegen.graph.nodes import Node
from confluir.codegen.graph.rewriting import rewrite
from confluir.formula import Symbol, substitute


@dataclass(frozen=True)
class Attention:
    """`mix`, whose left operand is `exp(score - shift) * scale`, with `score` a function of `query . key`.

    `shift` is a function of the row's largest score and `scale` of the sum of its exponentials.
    """

    mix: Contraction
    width: tuple[Symbol, ...]
    query: Expr
    key: Expr
    score: Expr
    shift: Expr
    scale: Expr
    clears_nan: bool  # whether a row of weights that is NaN counts as zeros

    @property
    def output(self) -> Node:
        return self.mix.output

    @property
    def location(self) -> str:
        return self.mix.location


def raise_attention(scores: Contraction, softmax: Node, mix: Contraction) -> Attention | None:
    if mix.left.op != "load" or mix.left.detail.buffer is not softmax or len(mix.depth) != 1 or softmax.expr is None:
        return None
    (position,) = mix.depth
    weight = rewrite(softmax.expr, values=softmax.values_at(mix.left.detail.indices))
    cleared = _cleared_of_nan(weight)
    parts = _softmax_parts(cleared or weight, position)
    if parts is None or parts[0].detail.buffer is not scores.output or scores.output.frozen != mix.output.frozen:
        return None
    score, shift, scale = parts
    if cleared and not _is_textbook(shift, scale):
        return None
    if any(load.detail.buffer is softmax for load in loads(mix.right, mix.epilogue)):
        return None
    at = scores.output.values_at(score.detail.indices)
    values = {variable: substitute(size, at) for variable, size in scores.inverse.items()}
    query, key, epilogue = (rewrite(expr, values=values) for expr in (scores.left, scores.right, scores.epilogue))
    if position in query.free:
        query, key = key, query
    if position in query.free or position not in key.free or not key.free.isdisjoint(mix.rows):
        return None
    return Attention(mix, scores.depth, query, key, epilogue, shift, scale, cleared is not None)


def _cleared_of_nan(value: Expr) -> Expr | None:
    """The `x` of `where(isnan(x), 0, x)`, which is how an ONNX export deals with rows that are masked out."""
    if value.op != "arith.select":
        return None
    test, replacement, x = value.args
    is_nan = test.op == "arith.cmpf" and test.args == (x, x) and test.detail in (CmpFPredicate.UNE, CmpFPredicate.UNO)
    if not is_nan or replacement is not constant(0, x.dtype):
        return None
    return x.args[0] if x.op == "rounded" else x


def _is_textbook(shift: Expr, scale: Expr) -> bool:
    """Whether they are the peak and one over the total. Then a row's weights are all NaN, or none is."""
    return shift.op == "given" and scale.op == "arith.divf" and scale.args == (constant(1, scale.dtype), shift)


def is_peak(shift: Expr) -> bool:
    """Whether no score exceeds it: it is the largest, or else the row is masked out whole."""
    if shift.op != "arith.select":
        return shift.op == "given"
    test, peak, _ = shift.args
    is_unmasked = test.op == "arith.cmpf" and test.detail == CmpFPredicate.UNE
    return peak.op == "given" and is_unmasked and test.args == (peak, constant(-math.inf, peak.dtype))


def mask_of(score: Expr, shift: Expr) -> tuple[Expr, bool] | None:
    """A condition, and the value of it for which a key's weight is zero whatever its product."""
    hidden = constant(-math.inf, score.dtype)
    if score.op not in ("arith.select", "when") or hidden not in score.args[1:] or not is_peak(shift):
        return None
    if any(part.op == "given" for part in walk(score.args[0])) or any(part.op == "check" for part in walk(score)):
        return None
    return score.args[0], score.args[1] is hidden


def _softmax_parts(weight: Expr, position: Symbol) -> tuple[Expr, Expr, Expr] | None:
    """The load of the score, the shift and the scale, if `weight` is a softmax along `position`."""
    if weight.op not in ("arith.mulf", "arith.divf"):
        return None
    numerator, scale = weight.args
    if weight.op == "arith.divf":
        scale = Expr(weight.op, scale.dtype, (Expr("constant", scale.dtype, detail=1.0), scale))
    if numerator.op != "math.exp" or numerator.args[0].op != "arith.subf":
        return None
    score, shift = numerator.args[0].args
    shift_of_peak = _of_statistic(shift, ("arith.maximumf", "arith.maxnumf"), score, position)
    scale_of_total = _of_statistic(scale, ("arith.addf",), numerator, position)
    if score.op != "load" or shift_of_peak is None or scale_of_total is None:
        return None
    return score, shift_of_peak, scale_of_total


def _of_statistic(value: Expr, combines: tuple[str, ...], term: Expr, position: Symbol) -> Expr | None:
    """`value` with a placeholder for the reduction of `term` along `position`, if it is a function of that alone."""
    statistic = next((part for part in walk(value) if part.op == "reduce"), None)
    if statistic is None or statistic.detail.combine not in combines or len(statistic.detail.variables) != 1:
        return None
    (own,) = statistic.detail.variables
    if own.high != position.high or rewrite(statistic.args[0], values={own: position.formula}) is not term:
        return None
    result = rewrite(value, expansions={statistic: Expr("given", value.dtype, detail=Given("statistic", ()))})
    return None if result.free or loads(result) else result
