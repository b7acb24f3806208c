"""Finds the ops that keep a piece from compiling, by lowering each alone."""

import operator
from typing import Any

import torch

from confluir.dynamo import kinds
from confluir.dynamo.extraction import capture_piece
from confluir.dynamo.partition import Piece, Sizes, single_op_piece
from confluir.errors import UnsupportedError
from confluir.ir.context import working_in
from confluir.lowering.pipelines import lower, pipeline_to_codegen

_LONGEST_REASON = 200


def failing_alone(piece: Piece, sizes: Sizes) -> dict[Any, str]:
    """With the reason for each. If none fails, sizes that depend on data are to blame, should there be any."""
    verdicts: dict[str, str | None] = {}
    failures = {}
    for node in piece.nodes:
        if isinstance(node.target, torch._ops.OperatorBase) and not kinds.is_arithmetic(node):
            if (key := _lowering_key(node)) not in verdicts:
                verdicts[key] = _refusal_of(node, sizes)
            if (reason := verdicts[key]) is not None:
                failures[node] = reason
    by_data = [
        node for node in piece.nodes if node.meta.get("unbacked_bindings") and node.target is not operator.getitem
    ]
    return failures or dict.fromkeys(by_data, "the size of its result depends on data")


def summary(error: Exception) -> str:
    """A refusal starts with the op and its place, which the caller gives again."""
    first, *refusals = str(error).splitlines() or [""]
    reason = refusals[0].partition(": ")[2] if first.startswith("cannot lower") else f"{type(error).__name__}: {first}"
    return reason[:_LONGEST_REASON]


def _lowering_key(node: Any) -> str:
    """Equal for nodes that lower alike."""
    operands = torch.fx.map_arg((node.args, node.kwargs), lambda source: repr(source.meta.get("val", source)))
    return repr((node.target, operands, [user.args[1] for user in node.users if user.target is operator.getitem]))


def _refusal_of(node: Any, sizes: Sizes) -> str | None:
    try:
        unit = capture_piece(single_op_piece(node, sizes), sizes, {}).unit
        with working_in(unit.module.context):
            lower(unit, pipeline_to_codegen("torch"))
    except UnsupportedError as error:
        return summary(error)
    return None
