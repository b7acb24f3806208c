"""Says which ops run in eager, or refuses to run them."""

import warnings
from collections.abc import Sequence
from typing import Any

from confluir.dynamo.kinds import op_of
from confluir.frontends.torch.decompositions.table import name_of
from confluir.frontends.torch.sandbox.source_lines import frames_of
from confluir.ir.locations import UNKNOWN
from confluir.lowering.unsupported import Refusal, refuse

_reported: set[tuple[str, str]] = set()


def refusal_of(node: Any, reason: str = "") -> Refusal:
    op = op_of(node)
    name = name_of(op) if hasattr(op, "_schema") else getattr(op, "__name__", node.name)
    called = str(node.meta.get("torch_fn", ("", ""))[1]).rpartition(".")[2]
    if called and called not in name:
        name += f" (from {called})"
    return Refusal(name, next((f"{file}:{line}" for file, line in frames_of(node)), UNKNOWN), reason)


def report(refusals: Sequence[Refusal], *, allowed: bool) -> None:
    """Compiling the same code again, as for other shapes, does not repeat the warning."""
    if refusals and not allowed:
        raise refuse(refusals, "native code")
    if fresh := [refusal for refusal in refusals if refusal[:2] not in _reported]:
        _reported.update(refusal[:2] for refusal in fresh)
        warn(fresh)


def warn(refusals: Sequence[Refusal]) -> None:
    lines = [f"  {op} at {where}{f': {reason}' if reason else ''}" for op, where, reason in dict.fromkeys(refusals)]
    warnings.warn("\n".join(["Confluir cannot compile these ops, and runs them in eager:", *lines]), stacklevel=2)


def forget() -> None:
    _reported.clear()
