"""`as_strided` addresses memory, which our tensors do not have; the strides of the trace say what lies where."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from confluir.errors import UnsupportedError
from confluir.frontends.torch.sizes.table import SizeTable
from confluir.ir import shapes
from confluir.ir.tensor import Tensor, emit


def as_strided(node: Any, operands: Sequence[Any], values: Mapping[Any, Any], sizes: SizeTable) -> Tensor:
    """The same read or scatter on the tensor that owns the memory, with its dimensions in memory order."""
    is_read = node.target is torch.ops.aten.as_strided.default
    view = node.args[0]
    owner = _owner(view) if is_read else view
    example, (_, *others, offset) = owner.meta["val"], operands
    order = _memory_order(example)
    if example.dtype != view.meta["val"].dtype or not statically_known_true(example.storage_offset() == 0):
        raise UnsupportedError("the memory that it addresses is not that of one whole tensor")
    if example.is_conj() != view.meta["val"].is_conj():
        raise UnsupportedError("its input is a conjugated view; call resolve_conj() on that first")
    if offset is None:
        offset = sizes.convert(view.meta["val"].storage_offset())
    result = emit("as_strided" if is_read else "as_strided_scatter", values[owner].permute(order), *others, offset)
    return result if is_read else result.permute(shapes.inverse(order))


def _owner(node: Any) -> Any:
    source = node.args[0] if node.target is operator.getitem else node
    is_view = getattr(source.target, "is_view", False) or source.target is torch.ops.aten._unsafe_view.default
    return _owner(source.args[0]) if is_view else node


def _memory_order(example: torch.Tensor) -> list[int]:
    """The dimensions from outermost to innermost."""
    order: list[int] = []
    if statically_known_true(example.numel() == 0):
        return list(range(example.ndim))
    span, remaining = 1, list(reversed(range(example.ndim)))
    while remaining:
        fitting = [dim for dim in remaining if statically_known_true(example.shape[dim] == 1)]
        fitting += [dim for dim in remaining if statically_known_true(example.stride(dim) == span)]
        if not fitting:
            raise UnsupportedError("the elements of its input overlap in memory, or leave gaps")
        remaining.remove(fitting[0])
        order.insert(0, fitting[0])
        span *= example.shape[fitting[0]]
    return order
