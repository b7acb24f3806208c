"""Chooses the weights to pack. Each call has to read those once more, to see that they have not changed."""

from typing import Any

import torch

from confluir.dynamo import kinds
from confluir.dynamo.kinds import value_of
from confluir.dynamo.layouts import expression_of
from confluir.frontends.torch.op_kinds import LOOKUPS, is_native

_ATEN = torch.ops.aten
_PRODUCTS = (_ATEN.mm.default, _ATEN.addmm.default)


def is_worth_packing(weight: Any) -> bool:
    is_static = not any(size.free_symbols for size in kinds.sizes_of(weight))
    return is_native(value_of(weight)) and is_static and not _is_best_read_in_place(weight)


def _is_best_read_in_place(node: Any) -> bool:
    """Whether it is only looked up, or multiplied with a single row, which reads each element once anyway."""

    def reads_in_place(user: Any) -> bool:
        if kinds.is_view(user):
            return _is_best_read_in_place(user)
        if user.target in _PRODUCTS:
            return user.args[-1] is node and expression_of(value_of(user).shape[0]) == 1
        return user.target in LOOKUPS and user.args[0] is node

    return all(map(reads_in_place, node.users))
