"""Tensors without elements. No op of TOSA takes or makes one, and few compilers for StableHLO expect them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from confluir.ir import literals, ops
from confluir.ir.context import create
from confluir.ir.inference import INFERENCE
from confluir.ir.tensor import Tensor, TensorType
from confluir.ir.types import builtin_tensor_type

_UPDATES = ("slice_scatter", "scatter.src", "scatter_reduce.two", "index_put.hacked_twin")
_STARTS = {"sum.dim_IntList": 0, "matmul": 0, "prod.dim_int": 1}


Maker = Callable[[TensorType], Tensor]


def rules(make: Maker) -> dict[str, Callable[..., Any]]:
    """`make` gives an empty result in the dialect."""
    return {name.removeprefix("aten."): partial(_without_empty, make, name) for name in INFERENCE}


def uninitialized(type_: TensorType) -> Tensor:
    return Tensor(create("tensor.empty", builtin_tensor_type(*type_)), *type_)


def stablehlo_constant(type_: TensorType) -> Tensor:
    data = np.zeros(tuple(map(int, type_.shape)), type_.dtype.numpy)
    value = literals.to_attribute(data, signless=type_.dtype.kind != "uint")
    return Tensor(create("stablehlo.constant", value.type, value=value), *type_)


def _without_empty(make: Maker, name: str, *operands: Any) -> Any:
    inferred = INFERENCE[name](*operands)
    first = inferred if isinstance(inferred, TensorType) else inferred[0]
    if 0 in first.shape:
        if not all(isinstance(size, int) for size in first.shape):
            return NotImplemented
        return make(first) if first is inferred else list(map(make, inferred))
    items = [item for operand in operands for item in (operand if isinstance(operand, list) else [operand])]
    if not any(isinstance(item, Tensor) and 0 in item.shape for item in items):
        return NotImplemented
    name = name.removeprefix("aten.")
    if name == "cat":
        return ops.cat([x.to(first.dtype) for x in operands[0] if 0 not in x.shape], operands[1])
    if name in _STARTS or name == "constant_pad_nd":
        return ops.full(first.shape, _STARTS.get(name, operands[-1]), first.dtype)
    return operands[0] if name in _UPDATES else NotImplemented
