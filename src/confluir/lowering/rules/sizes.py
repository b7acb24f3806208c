"""Integer arithmetic on sizes, which stays a formula and emits nothing."""

import operator
from functools import partial
from typing import Any

from confluir import dtypes
from confluir.formula import Formula, Size, maximum, minimum
from confluir.ir import shapes
from confluir.ir.tensor import Number, Tensor
from confluir.lowering.registry import rule


def _on_sizes(function: Any, *operands: Any) -> Any:
    if not all(isinstance(operand, int | Formula) for operand in operands):
        return NotImplemented
    if function in (operator.floordiv, operator.mod) and isinstance(operands[1], Formula):
        shapes.require(operands[1] - 1, f"the divisor {operands[1]} to be positive")
    return function(*operands)


for _name, _function in {
    "aten.add.int": operator.add,
    "aten.sub.int": operator.sub,
    "aten.mul.int": operator.mul,
    "aten.neg.int": operator.neg,
    "aten.floordiv.int": operator.floordiv,
    "aten.remainder.int": operator.mod,
    "prim.min.int": minimum,
    "prim.max.int": maximum,
}.items():
    rule(_name)(partial(_on_sizes, _function))


@rule("aten.size.int")
def size(x: Tensor, dim: int) -> Size:
    return x.shape[dim]


@rule("aten.numel")
def numel(x: Tensor) -> Size:
    return x.numel


@rule("aten.item", "aten._local_scalar_dense")
def item(x: Tensor) -> Number:
    return Number(x.reshape([]).to([dtypes.bool_, dtypes.int64, dtypes.float64][x.dtype.category]))
