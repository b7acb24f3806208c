"""Dropout that is off returns its argument itself, so an update of one shows in the other. torch traces a copy."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.nn import functional

_ATEN = torch.ops.aten
_SPELLINGS = (
    *(functional.dropout, torch.dropout, _ATEN.dropout, _ATEN.dropout.default),
    *(torch.dropout_, _ATEN.dropout_, _ATEN.dropout_.default),
)


def _is_idle(input: Any, p: Any = 0.5, training: Any = True, inplace: Any = False, *, train: Any = True) -> bool:
    is_valid = not isinstance(p, int | float) or 0 <= p <= 1
    return is_valid and (training is False or train is False or (isinstance(p, int | float) and p == 0))


def unchanged(input: Any, *_: Any, **__: Any) -> Any:
    return input


def _dropout(input: Any, *args: Any, **kwargs: Any) -> Any:
    return input if _is_idle(input, *args, **kwargs) else NotImplemented


def _native_dropout(input: Any, p: Any, train: Any) -> Any:
    """With this one it is the other way round."""
    return (input.clone(), torch.ones_like(input, dtype=torch.bool)) if train is False else NotImplemented


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(_SPELLINGS, _dropout),
    **dict.fromkeys((torch.native_dropout, _ATEN.native_dropout, _ATEN.native_dropout.default), _native_dropout),
}


def is_idle_dropout(node: Node) -> bool:
    return node.target in _SPELLINGS and _is_idle(*node.args, **node.kwargs)


def without_idle_dropouts(module: GraphModule) -> GraphModule:
    """For an exported program, whose own module stays as it is."""
    if not _needing_a_bypass(module):
        return module
    module = copy.deepcopy(module)
    for part in _needing_a_bypass(module):
        for node in filter(is_idle_dropout, list(part.graph.nodes)):
            node.replace_all_uses_with(node.all_input_nodes[0])
        part.recompile()
    return module


def _needing_a_bypass(module: GraphModule) -> list[GraphModule]:
    """Without an update the copy does no harm, and the body of a `torch.cond` may not return its argument."""
    parts = [part for part in module.modules() if isinstance(part, GraphModule)]
    return [part for part in parts if any(map(is_idle_dropout, part.graph.nodes)) and _updates(part)]


def _updates(module: GraphModule) -> bool:
    ops = [node.target for part in module.modules() if isinstance(part, GraphModule) for node in part.graph.nodes]
    return any(isinstance(op, torch._ops.OpOverload) and op._schema.is_mutable for op in ops)
