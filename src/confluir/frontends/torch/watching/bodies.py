"""Spells out the bodies of `torch.cond` and its kin, so that those traced at two sizes can be compared.

Dynamo hands a dynamic size to a body as an operand, and writes a static one into it. Here both are just their value.
"""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.types import py_sym_types

from confluir.frontends.torch.sizes.evaluation import evaluate


def spelled_out(arguments: Sequence[Any]) -> list[Any]:
    """The arguments of a higher-order op, whose operands come in lists."""
    operands = [operand for part in arguments if isinstance(part, tuple | list) for operand in part]
    ours: dict[Any, Any] = {}  # Dynamo has symbols of its own
    for body in (part for part in arguments if isinstance(part, GraphModule)):
        for node, operand in zip(body.graph.find_nodes(op="placeholder"), operands, strict=False):
            # From the end, since the body of a scan gets a row.
            pairs = zip(_sizes(_value(node))[::-1], _sizes(operand)[::-1], strict=False)
            ours |= {theirs.node.expr: size for theirs, size in pairs if isinstance(theirs, torch.SymInt)}
    with disable_proxy_modes_tracing():
        return _spelled(arguments, partial(_translated, ours))


def _spelled(arguments: Sequence[Any], translate: Callable[[Any], Any], depth: int = 0) -> list[Any]:
    """What the bodies use from outside is written where they use it, since Dynamo passes one tensor only once."""
    *leading, shared = arguments if isinstance(arguments[-1], tuple | list) else [*arguments, ()]
    return [_steps(part, shared, translate, depth) if isinstance(part, GraphModule) else part for part in leading]


def _steps(body: GraphModule, shared: Sequence[Any], translate: Callable[[Any], Any], depth: int) -> list[Any]:
    outside = dict(zip(body.graph.find_nodes(op="placeholder")[::-1], shared[::-1], strict=False))
    known: dict[Node, Any] = {}
    steps: list[Any] = []
    for node in body.graph.nodes:
        value = _value(node)
        if node.op == "get_attr":
            known[node] = attrgetter(node.target)(body)
        elif _is_size(value):
            known[node] = translate(value)
        elif node in outside:
            known[node] = outside[node]
        else:
            known[node] = f"step {len(steps)} at depth {depth}"
            args, kwargs = map_arg((node.args, node.kwargs), known.__getitem__)
            if isinstance(node.target, torch._ops.HigherOrderOperator):
                args = _spelled(args, translate, depth + 1)
            type_ = (translate(value.shape), value.dtype) if isinstance(value, torch.Tensor) else None
            steps.append((None if node.op == "placeholder" else node.target, args, dict(kwargs), type_))
    return steps


def _translated(ours: dict[Any, Any], size: Any) -> Any:
    """A size that cannot be told becomes something that equals nothing else."""
    if isinstance(size, torch.Size):
        return [_translated(ours, each) for each in size]
    if not isinstance(size, py_sym_types):
        return size
    if free_unbacked_symbols(size):
        return None
    if size.node.expr in ours:
        return ours[size.node.expr]
    symbols = list(size.node.expr.free_symbols)
    return evaluate(size.node.expr, symbols, *map(ours.get, symbols)) if ours.keys() >= {*symbols} else lambda: None


def _value(node: Node) -> Any:
    return node.meta.get("example_value")


def _sizes(value: Any) -> Sequence[Any]:
    return value.shape if isinstance(value, torch.Tensor) else [value]


def _is_size(value: Any) -> bool:
    if isinstance(value, torch.Size):
        return all(map(_is_size, value))
    return isinstance(value, (int, float, *py_sym_types)) and not free_unbacked_symbols(value)
