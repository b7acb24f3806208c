"""What has to be settled before AOTAutograd traces Dynamo's graph."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch._higher_order_ops import effects
from torch._inductor import config
from torch.nn import functional

from confluir.dynamo import layouts
from confluir.formula import span_of
from confluir.frontends.torch.decompositions import margin_loss
from confluir.frontends.torch.decompositions.table import name_of
from confluir.frontends.torch.substitutes.boolean_power import boolean_power, is_boolean_power
from confluir.frontends.torch.substitutes.idle_dropout import is_idle_dropout, unchanged
from confluir.lowering.registry import ops_with_users_rules

_CONTROL_FLOW = ("cond", "while_loop", "scan", "map_impl")
_CHECKPOINT = "tag_activation_checkpoint"
_MAY_FACTORIZE = re.compile(r"linalg_(?!.*norm)\w+|inverse|cholesky|lu|matrix_power")


def _interpolate(
    input: torch.Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> torch.Tensor:
    """Eager disregards a factor such as 1.1 along an axis that it does not lengthen, or for some modes doubles."""
    whole = (
        (1, 2) if mode == "nearest" and input.ndim > 3 else (1,) if mode.endswith("linear") and not antialias else ()
    )

    def effective(length: Any, factor: Any) -> Any:
        is_near = isinstance(factor, float) and int(factor) in whole and not factor.is_integer()
        return float(int(factor)) if is_near and torch.sym_int(length * factor) == length * int(factor) else factor

    if scale_factor is not None:
        factors = scale_factor if isinstance(scale_factor, list | tuple) else [scale_factor] * (input.ndim - 2)
        scale_factor = list(map(effective, input.shape[2:], factors))
    return functional.interpolate(input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)


def _empty_strided(size: Any, stride: Any, **options: Any) -> torch.Tensor:
    """As a view, whose gaps survive when torch replaces an update in place by a new tensor."""
    return torch.empty(span_of(size, stride), **options).as_strided(size, stride)


def _new_empty_strided(input: torch.Tensor, size: Any, stride: Any, **options: Any) -> torch.Tensor:
    return input.new_empty(span_of(size, stride), **options).as_strided(size, stride)


_WITH_GAPS = {torch.empty_strided: _empty_strided, "new_empty_strided": _new_empty_strided}

# Autograd decomposes these before any table of ours is asked, and not into what eager computes.
_FAITHFUL = {**margin_loss.SPELLINGS, functional.interpolate: _interpolate}


def _faithful_target(node: torch.fx.Node, *, is_nested: bool) -> Any:
    if node.op not in ("call_function", "call_method"):
        return None
    if node.target in _WITH_GAPS and not node.kwargs.get("requires_grad"):
        return _WITH_GAPS[node.target] if layouts.has_gaps(node.meta["example_value"]) else None
    if is_idle_dropout(node):
        # The body of a `torch.cond` may not return its argument, so there a copy stays unless an update would show.
        ends = node, node.all_input_nodes[0]
        return unchanged if not is_nested or any(end.meta["example_value"]._version for end in ends) else None
    examples: Any = torch.fx.map_arg((node.args, node.kwargs), lambda operand: operand.meta.get("example_value"))
    return boolean_power if is_boolean_power(node.target, *examples) else _FAITHFUL.get(node.target)


def _name_called(node: torch.fx.Node) -> str:
    return str(node.target) if node.op == "call_method" else getattr(node.target, "__name__", "")


def _nodes_within(module: torch.nn.Module) -> list[torch.fx.Node]:
    return [node for part in module.modules() if isinstance(part, torch.fx.GraphModule) for node in part.graph.nodes]


def losing_their_checks(module: torch.fx.GraphModule) -> list[torch.fx.Node]:
    """The factorizations that `_checks_without_tokens` cannot help, which would give NaN for a bad matrix."""
    nodes = _nodes_within(module)
    if _CHECKPOINT not in map(_name_called, nodes):
        return []
    operands = [each for node in nodes if _name_called(node) in _CONTROL_FLOW for each in node.all_input_nodes]
    held = [getattr(each.graph.owning_module, str(each.target)) for each in operands if each.op == "get_attr"]
    inside = [node for body in held if isinstance(body, torch.nn.Module) for node in _nodes_within(body)]
    return [node for node in inside if _MAY_FACTORIZE.fullmatch(_name_called(node))]


def _checks_without_tokens(module: torch.fx.GraphModule) -> Any:
    """The check that follows a factorization is ordered by a token, which cannot pass through a branch or a loop.

    Beside a checkpoint, torch refuses a check that has none.
    """
    calls = set(map(_name_called, _nodes_within(module)))
    if calls.isdisjoint(_CONTROL_FLOW) or _CHECKPOINT in calls:
        return nullcontext()
    usual, check = effects.has_effects, torch.ops.aten._linalg_check_errors.default
    return patch.object(effects, "has_effects", lambda op: op is not check and usual(op))


@contextmanager
def prepared(module: torch.fx.GraphModule) -> Iterator[None]:
    ruled, has_users_rule = ops_with_users_rules(), False
    for part in (part for part in module.modules() if isinstance(part, torch.fx.GraphModule)):
        calls = [node for node in part.graph.nodes if node.op == "call_function"]
        has_users_rule |= any(name_of(node.target) in ruled for node in calls)
        targets = {node: _faithful_target(node, is_nested=part is not module) for node in part.graph.nodes}
        if replaced := {node: target for node, target in targets.items() if target}:
            for node, target in replaced.items():
                node.op, node.target = "call_function", target
            part.recompile()
    # As in `decompose`, a rule for an op that updates tensors needs torch's older wrapper.
    wrapper = config.patch({"enable_auto_functionalized_v2": False} if has_users_rule else {})
    with wrapper, _checks_without_tokens(module):
        yield
