"""Integer arithmetic on sizes, which stays a formula and emits nothing."""

import operator
from functools import partial
from typing import Any

from confluir.formula import Formula, Size, maximum, minimum
from confluir.ir import ops, shapes
from confluir.ir.tensor import Tensor
from confluir.lowering.registry import rule


def _on_sizes(function: Any, *operands: Any) -> Any:
    return function(*operands) if all(isinstance(operand, int | Formula) for operand in operands) else NotImplemented


for _name, _function in {
    "aten.add.int": operator.add,
    "aten.sub.int": operator.sub,
    "aten.mul.int": operator.mul,
    "aten.neg.int": operator.neg,
    "aten.floordiv.int": lambda a, b: a // shapes.divisor(b),
    "aten.remainder.int": lambda a, b: a % shapes.divisor(b),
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


rule("aten.item", "aten._local_scalar_dense")(ops.item)
