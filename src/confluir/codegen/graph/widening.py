"""Sees through conversions that change no value, so that a tensor can stay in the type in which it is stored."""

from typing import NamedTuple

from confluir import dtypes
from confluir.codegen.graph.expr import Constant, Expr, applies
from confluir.codegen.graph.folding import apply, constant
from confluir.codegen.graph.ops import Op
from confluir.dtypes import DType

_FROM_UNSIGNED = (Op.EXTUI, Op.UITOFP)


class Narrow(NamedTuple):
    """An expression's own type is signless, so `dtype` says how to read it."""

    expr: Expr
    dtype: DType

    def to(self, dtype: DType) -> Expr:
        op, result = conversion(self.dtype, dtype), dtypes.lookup(dtype.signless)
        return self.expr if op is None else apply(op, result, self.expr)

    def constant(self, wide: Constant) -> Expr | None:
        """The same number in this type, if that has it for certain."""
        if self.dtype.is_float or wide.dtype.is_float:
            return constant(0, self.expr.dtype) if wide is constant(0, wide.dtype) else None
        fits = self.dtype.lowest <= wide.value <= self.dtype.highest
        return apply(Op.TRUNCI, self.expr.dtype, wide) if fits else None


def narrowest(value: Expr) -> Narrow:
    """What `value` was before it was widened."""
    if not applies(value, Op.EXTF, Op.EXTSI, Op.SITOFP, *_FROM_UNSIGNED) or value.args[0].dtype is dtypes.bool_:
        return Narrow(value, value.dtype)
    (operand,) = value.args
    dtype = dtypes.lookup(f"u{operand.dtype.name}") if value.op in _FROM_UNSIGNED else operand.dtype
    if not value.dtype.holds(dtype):
        return Narrow(value, value.dtype)
    earlier = narrowest(operand)
    return earlier if earlier.expr is not operand and dtype.holds(earlier.dtype) else Narrow(operand, dtype)


def conversion(narrow: DType, wide: DType) -> Op | None:
    """The op that widens the one to the other; None if they are the same."""
    if narrow.signless == wide.signless:
        return None
    if narrow.is_float:
        return Op.EXTF
    if wide.is_float:
        return Op.SITOFP if narrow.is_signed else Op.UITOFP
    return Op.EXTSI if narrow.is_signed else Op.EXTUI
