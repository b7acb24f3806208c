"""Native code takes and returns row-major tensors. Any other dense layout is one of those, permuted."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch

from confluir.ir.shapes import inverse

Order = tuple[int, ...]


def memory_order(tensor: torch.Tensor) -> Order:
    """The dimensions from outermost to innermost. Those that take no room stay where they are."""
    sizes, strides = [_hint(size) for size in tensor.shape], [_hint(stride) for stride in tensor.stride()]
    movable = [dim for dim in range(tensor.ndim) if sizes[dim] > 1 and strides[dim] > 0]
    ordered = iter(sorted(movable, key=lambda dim: -strides[dim]))
    return tuple(next(ordered) if dim in movable else dim for dim in range(tensor.ndim))


def is_row_major(order: Order) -> bool:
    return list(order) == sorted(order)


def has_gaps(tensor: torch.Tensor) -> bool:
    """Or elements that overlap, or unused memory before them."""
    if any(_hint(size) == 0 for size in tensor.shape):
        return False
    span = 1
    for dim in reversed(memory_order(tensor)):
        if _hint(tensor.shape[dim]) > 1 and _hint(tensor.stride(dim)) != span:
            return True
        span *= _hint(tensor.shape[dim])
    return _hint(tensor.storage_offset()) != 0


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def unpermuted(result: torch.Tensor, back: Sequence[int]) -> torch.Tensor:
    """In place, since autograd treats a view differently from a tensor that owns its memory."""
    shape, strides = result.shape, result.stride()
    return result.as_strided_([shape[dim] for dim in back], [strides[dim] for dim in back])


def is_dense_in(tensor: torch.Tensor, order: Order) -> bool:
    """Whether a traced tensor has the very strides of a permuted row-major one, at every size."""
    span = sympy.Integer(1)
    for dim in reversed(order):
        if expression_of(tensor.stride(dim)) != span:
            return False
        span *= expression_of(tensor.shape[dim]) or 1
    return expression_of(tensor.storage_offset()) == 0


def restrided(result: torch.Tensor, strides: Sequence[int], offset: int) -> torch.Tensor:
    """A dense result with these strides. It is copied only if its elements have to move."""
    shape = result.shape
    rows = list(zip(shape, strides, result.stride(), strict=True))
    if not result.numel() or (not offset and all(size == 1 or new == old for size, new, old in rows)):
        return result.as_strided_(shape, strides, offset)
    span = offset + 1 + sum((size - 1) * stride for size, stride, _ in rows)
    spread = result.new_empty(span).as_strided_(shape, strides, offset)
    once = tuple(slice(None) if stride else slice(1) for stride in strides)  # `copy_` refuses a stride of 0
    spread[once].copy_(result[once])
    return spread


def expression_of(size: Any) -> sympy.Expr:
    return sympy.Integer(size) if isinstance(size, int) else size.node.expr


def in_order(tensor: torch.Tensor, order: Order) -> torch.Tensor:
    return tensor.permute(order).contiguous().permute(inverse(order))


def _hint(size: Any) -> int:
    """Asking torch would add a guard. A size that depends on data is taken to be large."""
    if isinstance(size, int):
        return size
    expression, values = size.node.expr, size.node.shape_env.backed_var_to_val
    return int(expression.xreplace({symbol: values.get(symbol, 1 << 10) for symbol in expression.free_symbols}))
