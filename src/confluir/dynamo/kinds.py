"""What kind of thing each node of a graph is."""

import operator
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch.utils._pytree import tree_leaves

from confluir.frontends.torch.op_kinds import is_view_op

_ATEN = torch.ops.aten
_SCALARS = torch.SymInt | torch.SymFloat | torch.SymBool | int | float
_ASSERTIONS = ("aten._assert", "aten._functional_assert", "aten.sym_constrain_range", "aten._linalg_check_errors")
SIZE_QUERIES = (_ATEN.sym_size.int, _ATEN.sym_numel.default, _ATEN.sym_stride.int, _ATEN.sym_storage_offset.default)


def value_of(node: Any) -> Any:
    return node.meta.get("val")


def is_view(node: Any) -> bool:
    return is_view(node.args[0]) if node.target is operator.getitem else is_view_op(node.target)


def base_of(node: Any) -> Any:
    """The node whose memory it views, or else itself."""
    return base_of(node.args[0]) if is_view(node) else node


def is_arithmetic(node: Any) -> bool:
    """Whether it computes a number from sizes or from other numbers."""
    is_python = not isinstance(node.target, torch._ops.OperatorBase) and node.target is not operator.getitem
    return isinstance(value_of(node), _SCALARS) and (is_python or node.target in SIZE_QUERIES)


def is_assertion(node: Any) -> bool:
    return str(op_of(node)).startswith(_ASSERTIONS)


def op_of(node: Any) -> Any:
    """torch wraps an op that has an effect, updates a tensor, or has to draw the same numbers twice."""
    wrapped = [item for item in node.args[:2] if isinstance(item, torch._ops.OpOverload)]
    return wrapped[0] if wrapped and isinstance(node.target, torch._ops.HigherOrderOperator) else node.target


def tensors_of(node: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value_of(node)) if isinstance(leaf, torch.Tensor)]


def sizes_of(node: Any) -> Iterator[sympy.Expr]:
    """The symbolic sizes in the shapes of its results."""
    return (size.node.expr for x in tensors_of(node) for size in x.shape if isinstance(size, torch.SymInt))
