"""Tensors made from numbers."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from confluir import dtypes
from confluir.dtypes import DType
from confluir.errors import UnsupportedError
from confluir.formula import Formula, Size, ceildiv, maximum
from confluir.ir import ops
from confluir.ir.tensor import Operand, Tensor, as_tensor, number_dtype, result_type
from confluir.lowering.registry import rule


def _chosen(code: int | None, default: DType) -> DType:
    return default if code is None else dtypes.lookup(code)


@rule("aten.full")
def full(shape: Sequence[Size], value: Operand, dtype: int | None, *_: Any) -> Any:
    # Upstream cannot fill with an unsigned value; a rank-0 fill is our own primitive.
    return ops.full(shape, value, _chosen(dtype, result_type(value))) if shape else NotImplemented


@rule("aten.scalar_tensor")
def scalar_tensor(value: Operand, dtype: int | None, *_: Any) -> Tensor:
    return as_tensor(value, _chosen(dtype, dtypes.float32))


@rule("prim.NumToTensor.Scalar")
def boxed(value: Any) -> Tensor:
    return as_tensor(value, number_dtype(value))


@rule("aten.full_like")
def full_like(x: Tensor, value: Operand, dtype: int | None, *_: Any) -> Tensor:
    return ops.full(x.shape, value, _chosen(dtype, x.dtype))


@rule("aten.new_full")
def new_full(x: Tensor, shape: Sequence[Size], value: Operand, dtype: int | None, *_: Any) -> Tensor:
    return ops.full(shape, value, _chosen(dtype, x.dtype))


@rule("aten.fill.Scalar", "aten.fill.Tensor")
def fill(x: Tensor, value: Operand) -> Tensor:
    return ops.full(x.shape, value, x.dtype)


def _constant(value: int, shape: Sequence[Size], dtype: int | None, *_: Any) -> Tensor:
    return ops.full(shape, value, _chosen(dtype, dtypes.float32))


rule("aten.zeros", "aten.empty.memory_format")(partial(_constant, 0))
rule("aten.ones")(partial(_constant, 1))
rule("aten.empty_strided", "aten.empty_permuted")(lambda shape, _, *options: _constant(0, shape, *options))
rule("aten.zeros_like", "aten.empty_like")(lambda x, *options: full_like(x, 0, *options))
rule("aten.ones_like")(lambda x, *options: full_like(x, 1, *options))
rule("aten.new_zeros", "aten.new_empty")(lambda x, shape, *options: new_full(x, shape, 0, *options))
rule("aten.new_ones")(lambda x, shape, *options: new_full(x, shape, 1, *options))


@rule("aten.arange.start_step")
def arange(start: Any, end: Any, step: Any, dtype: int | None, *_: Any) -> Tensor:
    bounds = (start, end, step)
    whole = not any(isinstance(bound, float) for bound in bounds)
    result = _chosen(dtype, dtypes.int64 if whole else dtypes.float32)
    if not result.is_float or all(not isinstance(bound, float) or bound.is_integer() for bound in bounds):
        start, end, step = (int(bound) if isinstance(bound, float) else bound for bound in bounds)
    if any(isinstance(bound, float) for bound in (start, end, step)):
        if any(isinstance(bound, Formula) for bound in bounds):
            raise UnsupportedError("a range with dynamic bounds needs a whole step")
        return (ops.arange(math.ceil((end - start) / step)).to(dtypes.float64) * step + start).to(result)
    if result is not dtypes.int64 and not any(isinstance(bound, Formula) for bound in bounds):
        count: Size = math.ceil((bounds[1] - bounds[0]) / bounds[2])
    else:
        count = ceildiv(start - end, -step) if isinstance(step, int) and step < 0 else ceildiv(end - start, step)
    values = ops.arange(maximum(count, 0))
    values = values if step == 1 else values * step
    return (values if start == 0 else values + start).to(result)


@rule("aten.arange.start")
def arange_from(start: Any, end: Any, *options: Any) -> Tensor:
    return arange(start, end, 1, *options)


@rule("aten.arange")
def arange_to(end: Any, dtype: int | DType | None, *options: Any) -> Any:
    if dtype is not None and dtypes.lookup(dtype) is dtypes.int64 and isinstance(end, int | Formula):
        return NotImplemented
    return arange(0, end, 1, dtype, *options)  # type: ignore[arg-type]
