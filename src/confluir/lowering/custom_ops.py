"""Keeps a user's own ops whole in exported IR, for the compiler downstream."""

from collections.abc import Sequence
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import func
from torch_mlir.passmanager import PassManager

from confluir.ir.context import create, main_function, nested_ops
from confluir.ir.types import builtin_tensor_type, integer, read_tensor_type
from confluir.lowering.unsupported import REFUSAL, op_name, statements

_DISGUISED = "confluir.attributes"
_SCALARS = {"!torch.int": "i64", "!torch.float": "f64", "!torch.bool": "i1"}
_BUILT_IN = ("aten", "prim", "prims", "confluir")
_USUAL_DIALECTS = ("torch", "torch_c", "arith", "math", "linalg", "tensor", "scf", "cf")


def is_custom(op: ir.Operation) -> bool:
    is_opaque = op.name == "torch.operator" and REFUSAL not in op.attributes
    return is_opaque and op_name(op).partition(".")[0] not in _BUILT_IN


def foreign_ops(module: ir.Module) -> list[ir.Operation]:
    """Calls in the place of custom ops, and ops of a user's dialect."""
    return [op for op in statements(main_function(module)) if op.name.partition(".")[0] not in _USUAL_DIALECTS]


def without_contract(passes: Sequence[str]) -> list[str]:
    """Upstream's pipelines end by checking that only the ops that they know are left."""
    text = str(PassManager.parse(f"builtin.module({','.join(passes)})")).removeprefix("builtin.module(")[:-1]
    steps, _, last = text.rpartition(",")
    return [steps] if last.startswith("torch-verify-") else list(passes)


def disguise(module: ir.Module) -> None:
    """The pipeline to StableHLO has that check in its middle, and cannot be taken apart. It admits custom calls."""
    for op in [op for op in foreign_ops(module) if not op.regions]:
        attributes = {"call_target_name": ir.StringAttr.get(op.name), "has_side_effect": ir.BoolAttr.get(True)}
        attributes[_DISGUISED] = ir.DictAttr.get({name: op.attributes[name] for name in op.attributes})
        _replace(op, "stablehlo.custom_call", attributes)


def unmask(module: ir.Module) -> None:
    for op in [op for op in nested_ops(module.operation) if _DISGUISED in op.attributes]:
        _replace(op, op.attributes["call_target_name"].value, {a.name: a.attr for a in op.attributes[_DISGUISED]})


def _replace(op: ir.Operation, name: str, attributes: dict[str, ir.Attribute]) -> None:
    with ir.InsertionPoint(op), op.location:
        new = ir.Operation.create(name, [value.type for value in op.results], list(op.operands), attributes)
    _erase(op, new.results)


def _erase(op: ir.Operation, replacements: Sequence[ir.Value]) -> None:
    for old, new in zip(op.results, replacements, strict=True):
        old.replace_all_uses_with(new)
    op.erase()


def to_calls(module: ir.Module) -> None:
    """Each custom op becomes a call of a declared function, whose attributes name it and hold its constants."""
    declared: dict[tuple[Any, ...], str] = {}
    for op in [op for op in statements(main_function(module)) if is_custom(op)]:
        operands: list[ir.Value] = []
        arguments = ir.ArrayAttr.get([_argument(value, operands) for value in op.operands])
        type_ = ir.FunctionType.get(*([_builtin(value.type) for value in values] for values in (operands, op.results)))
        name = op_name(op)
        if (key := (name, type_, arguments)) not in declared:
            variants = sum(other == name for other, _, _ in declared)
            declared[key] = f"{name}${variants}" if variants else name
            declaration = func.FuncOp(declared[key], type_, visibility="private", ip=ir.InsertionPoint(module.body))
            declaration.attributes["confluir.op"] = ir.StringAttr.get(name)
            declaration.attributes["confluir.arguments"] = arguments
        with ir.InsertionPoint(op), op.location:
            given = [create(f"torch_c.to_{_cast(x.type)}", _builtin(x.type), [x]) for x in operands]
            pairs = zip(op.results, func.CallOp(list(type_.results), declared[key], given).results, strict=True)
            results = [create(f"torch_c.from_{_cast(old.type)}", old.type, [new]) for old, new in pairs]
        _erase(op, results)


def _cast(type_: ir.Type) -> str:
    return _SCALARS.get(str(type_), "builtin_tensor")


def _builtin(type_: ir.Type) -> ir.Type:
    return ir.Type.parse(_cast(type_)) if str(type_) in _SCALARS else builtin_tensor_type(*read_tensor_type(type_))


def _argument(value: ir.Value, operands: list[ir.Value]) -> ir.Attribute:
    """A constant, `unit` for None, an array for a list, and `{operand = n}` for what the call passes."""
    owner = value.owner.operation if isinstance(value, ir.OpResult) else None
    if owner is not None and owner.name == "torch.prim.ListConstruct":
        return ir.ArrayAttr.get([_argument(item, operands) for item in owner.operands])
    if owner is not None and owner.name.startswith("torch.constant."):
        return owner.attributes["value"] if "value" in owner.attributes else ir.UnitAttr.get()
    operands.append(value)
    return ir.DictAttr.get({"operand": integer(len(operands) - 1)})
