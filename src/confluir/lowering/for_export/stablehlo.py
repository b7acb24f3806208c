"""What StableHLO alone needs."""

from collections.abc import Callable
from typing import Any

from confluir import dtypes
from confluir.formula import Formula
from confluir.ir.context import create
from confluir.ir.tensor import Tensor, active_builder
from confluir.ir.types import builtin_tensor_type, element_type, integer


def _arange(count: Any, *_: Any) -> Any:
    """Upstream works out a dynamic length in floating point, which hides that it is a size."""
    if not isinstance(count, Formula):
        return NotImplemented
    length = create("torch_c.to_i64", element_type(dtypes.int64), [active_builder.get().integer(count)])
    shape = create("tensor.from_elements", builtin_tensor_type([1], dtypes.int64), [length])
    type_ = builtin_tensor_type([count], dtypes.int64)
    return Tensor(create("stablehlo.dynamic_iota", type_, [shape], iota_dimension=integer(0)), [count], dtypes.int64)


RULES: dict[str, Callable[..., Any]] = {"arange": _arange}
