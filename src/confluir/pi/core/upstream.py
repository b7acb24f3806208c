"""Records an op that has no rule. Upstream's shape and dtype functions give its result types."""

from collections.abc import Sequence
from typing import Any

from torch_mlir import ir

from confluir import dtypes
from confluir.errors import CompileError, UnsupportedError
from confluir.formula import Formula
from confluir.ir import locations, schemas
from confluir.ir.context import create, main_function
from confluir.ir.tensor import Number
from confluir.ir.tensor import Tensor as Value
from confluir.ir.types import read_tensor_type, torch_tensor_type, torch_type
from confluir.pi.core.errors import NotInferred, user_frames
from confluir.pi.core.recording import Recording

_REFINE = [
    "torch-shape-refinement-pipeline",
    "torch-reify-dtype-calculations,inline,func.func(torch-simplify-dtype-calculations),symbol-dce",
    "func.func(torch-drop-abstract-interp-calculations,canonicalize),torch-refine-public-return",
]
_NUMBERS = {"!torch.int": dtypes.int64, "!torch.float": dtypes.float64}
_KINDS = {bool: "bool", int: "int", Formula: "int", float: "float", str: "str", Value: "Tensor", type(None): "none"}


def record(recording: Recording, name: str, operands: Sequence[Any]) -> Any:
    """Lists, strings and dicts come back as bare SSA values, which other such ops accept."""
    schema = schemas.table()[name]
    element = _element_kind(operands, schemas.operand_types(name))
    with locations.from_frames(user_frames()):
        values = [_operand(recording, x, row[1], element) for x, row in zip(operands, schema.operands, strict=True)]
        types = [_type(kind, element, operands) for _, kind in schema.results]
        op = ir.Operation.create(f"torch.{name}", types, values)
        try:
            op.verify()
            if torch_type("vtensor") in types:
                _refine(op)
        except (ir.MLIRError, CompileError, UnsupportedError):
            op.erase()
            raise NotInferred(f"torch-mlir cannot tell the type of the result of {name} for these operands") from None
        results = [_result(recording, value) for value in op.results]
    return results[0] if len(results) == 1 else results or None


def _refine(op: ir.Operation) -> None:
    # These start worker processes, which no other part of recording needs.
    from confluir.ir.passes import run_passes
    from confluir.lowering.unsupported import isolated

    refined = main_function(run_passes(isolated(op)[0], _REFINE)).attributes["function_type"].value.results
    for result, type_ in zip(op.results, refined, strict=True):
        if result.type == torch_type("vtensor"):
            read_tensor_type(type_)
            result.set_type(type_)


def _kind_of(value: Any) -> str:
    if isinstance(value, Number):
        return "float" if value.tensor.dtype.is_float else "int"
    if isinstance(value, ir.Value):
        return str(value.type).removeprefix("!torch.")
    return f"List[{_kind_of(value[0]) if value else 'int'}]" if isinstance(value, list) else _KINDS[type(value)]


def _element_kind(operands: Sequence[Any], kinds: Sequence[str]) -> str:
    """What the type variable `t` of a generic op stands for."""
    for operand, kind in zip(operands, kinds, strict=True):
        if kind.endswith((" t]", "[t]")):
            if isinstance(operand, ir.Value):
                return str(operand.type).rpartition(" " if "dict" in str(operand.type) else "<")[2].rstrip(">")
            return _kind_of(next(iter(operand.values() if isinstance(operand, dict) else operand), 0))
    return "int"


def _operand(recording: Recording, value: Any, kind: str, element: str) -> ir.Value:
    if isinstance(value, ir.Value):
        return value
    if isinstance(value, dict):
        keys, items = ([_operand(recording, x, "t", element) for x in part] for part in (value, value.values()))
        sizes = ir.DenseI32ArrayAttr.get([len(keys), len(items)])
        return create("torch.prim.DictConstruct", _type(kind, element, ()), keys + items, operandSegmentSizes=sizes)
    if kind in ("t", "t1", "t2", "Any"):
        kind = _kind_of(value)
    value = int(value) if isinstance(value, bool) and "number" in kind else value  # the dialect has no boolean Scalar
    return recording.builder.operand(value, kind.replace("[t]", f"[{element}]"))


def _type(kind: str, element: str, operands: Sequence[Any]) -> ir.Type:
    if kind == "number":
        is_float = any(x.dtype.is_float if isinstance(x, Value) else _kind_of(x) == "float" for x in operands)
        kind = "float" if is_float else "int"
    kind = element if kind == "t" else kind.replace("[t]", f"[{element}]").replace(" t]", f" {element}]")
    for old, new in {"Tensor": "vtensor", "List[": "list<", "Dict[": "dict<", "Optional[": "optional<"}.items():
        kind = kind.replace(old, new)
    return torch_type(kind.replace("]", ">"))


def _result(recording: Recording, value: ir.Value) -> Any:
    if str(value.type).startswith("!torch.vtensor<"):
        return recording.builder.adopt(value)
    if value.type == torch_type("bool"):
        return Number(_result(recording, create("torch.aten.Int.bool", torch_type("int"), [value])).tensor != 0)
    if dtype := _NUMBERS.get(str(value.type)):
        return Number(Value(create("torch.prim.NumToTensor.Scalar", torch_tensor_type((), dtype), [value]), (), dtype))
    return value
