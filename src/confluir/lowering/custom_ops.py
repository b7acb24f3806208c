"""Keeps a user's own ops whole in exported IR, for the compiler downstream."""

from collections.abc import Sequence
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import func
from torch_mlir.passmanager import PassManager

from confluir.ir.context import main_function
from confluir.ir.types import integer
from confluir.lowering.unsupported import REFUSAL, op_name, statements

_BUILT_IN = ("aten", "prim", "prims", "confluir")
_USUAL_DIALECTS = ("torch", "torch_c", "arith", "math", "linalg", "tensor", "scf", "cf")


def is_custom(op: ir.Operation) -> bool:
    is_opaque = op.name == "torch.operator" and REFUSAL not in op.attributes
    return is_opaque and op_name(op).partition(".")[0] not in _BUILT_IN


def has_foreign_ops(module: ir.Module) -> bool:
    """Calls in the place of custom ops, or ops of a user's dialect."""
    return any(op.name.partition(".")[0] not in _USUAL_DIALECTS for op in statements(main_function(module)))


def without_contract(passes: Sequence[str]) -> list[str]:
    """Upstream's pipelines end by checking that only the ops that they know are left."""
    text = str(PassManager.parse(f"builtin.module({','.join(passes)})")).removeprefix("builtin.module(")[:-1]
    steps, _, last = text.rpartition(",")
    return [steps] if last.startswith("torch-verify-") else list(passes)


def to_calls(module: ir.Module) -> None:
    """Each custom op becomes a call of a declared function, whose attributes name it and hold its constants."""
    declared: dict[tuple[Any, ...], str] = {}
    for op in [op for op in statements(main_function(module)) if is_custom(op)]:
        operands: list[ir.Value] = []
        arguments = ir.ArrayAttr.get([_argument(value, operands) for value in op.operands])
        type_ = ir.FunctionType.get([value.type for value in operands], [value.type for value in op.results])
        name = op_name(op)
        if (key := (name, type_, arguments)) not in declared:
            variants = sum(other == name for other, _, _ in declared)
            declared[key] = f"{name}${variants}" if variants else name
            declaration = func.FuncOp(declared[key], type_, visibility="private", ip=ir.InsertionPoint(module.body))
            declaration.attributes["confluir.op"] = ir.StringAttr.get(name)
            declaration.attributes["confluir.arguments"] = arguments
        call = func.CallOp(list(type_.results), declared[key], operands, loc=op.location, ip=ir.InsertionPoint(op))
        for old, new in zip(op.results, call.results, strict=True):
            old.replace_all_uses_with(new)
        op.erase()


def _argument(value: ir.Value, operands: list[ir.Value]) -> ir.Attribute:
    """A constant, `unit` for None, an array for a list, and `{operand = n}` for what the call passes."""
    owner = value.owner.operation if isinstance(value, ir.OpResult) else None
    if owner is not None and owner.name == "torch.prim.ListConstruct":
        return ir.ArrayAttr.get([_argument(item, operands) for item in owner.operands])
    if owner is not None and owner.name.startswith("torch.constant."):
        return owner.attributes["value"] if "value" in owner.attributes else ir.UnitAttr.get()
    operands.append(value)
    return ir.DictAttr.get({"operand": integer(len(operands) - 1)})
