"""Upstream's passes, from the object graph to one function in which most tensors are values."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch_mlir import ir

from confluir.errors import CompileError, UnsupportedError
from confluir.frontends.torchscript.schemas import NORMS, TRAINING, find_operator
from confluir.ir.context import main_function, nested_ops, to_bytecode
from confluir.ir.passes import run_passes

_HIDDEN, _HIDDEN_NAME = "confluir.hidden", "confluir.op"
_STRUCTURE = ("func.", "torch.constant.", "torch.global_slot", "torch.prim.If", "torch.prim.Loop", "torch.derefine")
_MISHANDLED = {
    "aten.any.dims",  # its folder crashes on a tensor of unknown rank
    *("aten.bernoulli_.float", "aten.arange.start_out"),  # become ops that PyTorch lacks, or that cannot resize
    # Taken for copies, but they may return their argument or a view of it.
    *("aten.dropout", "aten.type_as", "aten.atleast_1d", "aten.atleast_2d", "aten.einsum"),
}


def stages(module: ir.Module) -> Iterator[tuple[str, ir.Module]]:
    if any(op.operation.name == "torch.nn_module" for op in module.body):
        try:
            module = run_passes(
                module, ["torch-globalize-object-graph,symbol-dce,inline{default-pipeline=},symbol-dce"]
            )
        except CompileError as error:
            raise UnsupportedError(f"the module cannot be flattened: {error}") from None
    yield "globalized", module

    context = ir.Context.current
    context.allow_unregistered_dialects = True
    try:
        reduced = run_passes(_hidden(module), ["func.func(torch-reduce-op-variants)"])
        values = run_passes(reduced, ["func.func(torch-maximize-value-semantics)"])
    finally:
        context.allow_unregistered_dialects = False
    yield "reduced-op-variants", _revealed(reduced)
    yield "value-semantics", _revealed(values)


def _hidden(module: ir.Module) -> ir.Module:
    """A copy in which the passes cannot see the ops that they would reject or get wrong.

    Both passes fold as they go, and the folders of numbers round as C does and forget NaN.
    """
    module = ir.Module.parse(to_bytecode(module))
    ops = list(nested_ops(main_function(module)))
    for op in [op for op in ops if not (op.name.startswith(_STRUCTURE) or _is_safe(op) or _is_fixed_list(op))]:
        _rename(op, _HIDDEN, {**_attributes(op), _HIDDEN_NAME: ir.StringAttr.get(op.name)})
    return module


def _revealed(module: ir.Module) -> ir.Module:
    for op in [op for op in nested_ops(main_function(module)) if op.name == _HIDDEN]:
        attributes = _attributes(op)
        _rename(op, attributes.pop(_HIDDEN_NAME).value, attributes)
    return module


def _is_safe(op: ir.Operation) -> bool:
    if not _is_tensor_op(op.name) or not all(map(_is_plain, op.operands)):
        return False
    if op.name.removeprefix("torch.") in NORMS:
        flag = op.operands[TRAINING]
        is_constant = isinstance(flag, ir.OpResult) and flag.owner.operation.name == "torch.constant.bool"
        return is_constant and not flag.owner.attributes["value"].value
    # A concatenation of one tensor would be folded to that tensor, and so share its memory.
    return op.name != "torch.aten.cat" or len(op.operands[0].owner.operands) > 1


@cache
def _is_tensor_op(name: str) -> bool:
    operator = find_operator(name.removeprefix("torch."))
    if operator is None or name.removeprefix("torch.") in _MISHANDLED or torch.Tag.inplace_view in operator.tags:
        return False
    arguments, returns = (
        [str(item.type) for item in items] for items in (operator._schema.arguments, operator._schema.returns)
    )
    return "Tensor" in arguments + returns and not any("[Tensor" in kind for kind in returns)


def _is_plain(operand: ir.Value) -> bool:
    """ReduceOpVariants gives up on a list or an optional unless it sees what is in it, and overlooks `append`."""
    type_ = str(operand.type)
    source = operand.owner.operation if isinstance(operand, ir.OpResult) else None
    if source is not None and source.name == "torch.prim.ListConstruct":
        return _is_fixed_list(source)
    if source is not None and source.name == "torch.derefine" and "tensor" in type_:
        return type_ == "!torch.optional<tensor>" and _is_tensor_or_none(source.operands[0])
    return "tensor" not in type_ or _is_tensor_or_none(operand)


def _is_fixed_list(op: ir.Operation) -> bool:
    if op.name != "torch.prim.ListConstruct" or not all(
        _is_tensor_op(use.owner.operation.name) for use in op.result.uses
    ):
        return False
    return "tensor" not in str(op.result.type) or all(map(_is_tensor_or_none, op.operands))


def _is_tensor_or_none(value: ir.Value) -> bool:
    return str(value.type) in ("!torch.tensor", "!torch.none")


def _attributes(op: ir.Operation) -> dict[str, Any]:
    return {name: op.attributes[name] for name in op.attributes}


def _rename(op: ir.Operation, name: str, attributes: dict[str, Any]) -> None:
    types = [result.type for result in op.results]
    new = ir.Operation.create(name, types, list(op.operands), attributes, loc=op.location, ip=ir.InsertionPoint(op))
    for old_result, new_result in zip(op.results, new.results, strict=True):
        old_result.replace_all_uses_with(new_result)
    op.erase()
