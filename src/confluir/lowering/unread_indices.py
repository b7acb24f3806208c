"""Checks all the indices of a lookup of which the program may use only a part.

An index is otherwise checked where its element is computed, and `x[i][:1]` never computes the others.
"""

from collections.abc import Sequence
from typing import Any

from torch_mlir import ir

from confluir.formula import Size
from confluir.ir import ops
from confluir.ir.tensor import Tensor
from confluir.lowering.unsupported import op_name

_LOOKUPS = ("aten.embedding", "aten.gather", "aten.index.Tensor", "aten.index_select", "aten.take")
# The ops that may leave elements of their first operand unread.
_PICKING = frozenset(
    (
        *("slice", "select", "narrow", "split", "split_with_sizes", "chunk", "unbind", "diagonal", "as_strided"),
        *("embedding", "gather", "index", "index_select", "take", "masked_select", "unfold"),
        *("zeros_like", "ones_like", "full_like", "empty_like", "new_zeros", "new_ones", "new_full", "new_empty"),
    )
)
# The ops that are computed whole, whatever is read of them.
_WHOLE = frozenset(("linear", "matmul", "mm", "addmm", "bmm", "item", "_local_scalar_dense"))


def check_unread_indices(op: ir.Operation, operands: Sequence[Any]) -> None:
    if op_name(op) not in _LOOKUPS or _is_read_whole(op.result):
        return
    for index, lowest, size in _indices(op_name(op), *operands):
        if index.numel != 1 and index.dtype.is_signed:  # any other is a mask
            ops.require_all((index >= lowest) & (index < size), "index out of range")


def _indices(name: str, x: Tensor, *rest: Any) -> list[tuple[Tensor, Size, Size]]:
    """Each index tensor, its lowest valid value, and the size that it indexes."""
    if name == "aten.embedding":
        return [(rest[0], 0, x.shape[0])]
    if name == "aten.take":
        return [(rest[0], -x.numel, x.numel)]
    if name != "aten.index.Tensor":
        return [(rest[1], 0, x.shape[rest[0]] if x.rank else 1)]
    found, dim = [], 0
    for index in rest[0]:
        if index is not None:
            found.append((index, -x.shape[dim], x.shape[dim]))
        dim += 1 if index is None or index.dtype.is_signed else index.rank
    return found


def _is_read_whole(result: ir.Value) -> bool:
    pending, seen = [result], {result}
    for value in pending:
        for use in value.uses:
            user = use.owner.operation
            name = op_name(user).split(".")[1]
            if name in _WHOLE or not user.results:  # it is returned, or asserted
                return True
            if name not in _PICKING or use.operand_number:
                following = {each for each in user.results if "tensor" in str(each.type)} - seen
                pending += following
                seen |= following
    return False
