"""TorchScript's own ops: on tuples, optionals, objects and the attributes of tensors; and the way to all others."""

import contextlib
import enum
from collections.abc import Callable
from typing import Any

import torch

from confluir.errors import UnsupportedError
from confluir.frontends.torch.substitutes.recurrent import KINDS
from confluir.frontends.torchscript import containers, numbers, rows, tensors
from confluir.frontends.torchscript.code import Instruction
from confluir.frontends.torchscript.machine import Machine
from confluir.frontends.torchscript.schemas import find_operator
from confluir.frontends.torchscript.values import (
    SYMBOLIC,
    UNINITIALIZED,
    UNKNOWN_TEXT,
    Box,
    Maybe,
    Object,
    number_type,
    parts_of,
    settled,
    unboxed,
)

_NUMBER_KINDS = {"IntType": torch.int64, "FloatType": torch.float64, "BoolType": torch.bool}


def _is(a: Any, b: Any) -> Any:
    if isinstance(a, Maybe) or isinstance(b, Maybe):
        if a is not None and b is not None:
            raise UnsupportedError("an optional that depends on data can only be compared with None")
        return torch.sym_not((a or b).is_present)
    return a == b if number_type(a) is number_type(b) is torch.bool else a is b


def _present(value: Any) -> Any:
    return value.value if isinstance(value, Maybe) else value


def _text(value: Any) -> str:
    is_known = not any(isinstance(part, SYMBOLIC | torch.Tensor | Box | Maybe) for part in parts_of(value))
    return str(value) if is_known else UNKNOWN_TEXT


def _format(template: str, *values: Any) -> str:
    first, *rest = template.split("{}")
    return first + "".join(_text(value) + piece for value, piece in zip(values, rest, strict=False))


def _ignored(*_: Any) -> None:
    return None


_PLAIN: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("derefine", "tensor_static_info_cast", "prim.TupleUnpack"), lambda x: x),
    **dict.fromkeys(("prim.unchecked_cast", "prim.unchecked_unwrap_optional"), _present),
    **dict.fromkeys(("prim.Print", "aten.warn", "aten.set_grad_enabled", "prim.Exit"), _ignored),
    **dict.fromkeys(
        ("aten.is_grad_enabled", "aten.is_autocast_enabled", "aten.is_autocast_cpu_enabled"), lambda *_: False
    ),
    **dict.fromkeys(("prim.requires_grad", "prim.is_cuda", "prim.is_nested", "prim.is_sparse"), lambda _: False),
    **dict.fromkeys(("prim.is_quantized", "prim.is_mkldnn", "prim.is_meta", "prim.is_mps"), lambda _: False),
    "prim.TupleIndex": lambda items, index: items[index],
    "aten.is_scripting": lambda: True,
    "aten.has_torch_function": lambda *_: False,
    "prim.is_cpu": lambda _: True,
    "prim.device": lambda _: torch.device("cpu"),
    "prim.layout": lambda _: 0,
    "prim.Uninitialized": lambda: UNINITIALIZED,
    "prim.ListConstruct": lambda *items: list(items),
    "prim.ListUnpack": rows.spell_out,
    "prim.TupleConstruct": lambda *items: items,
    "prim.DictConstruct": lambda *items: dict(
        zip(map(containers.key, items[: len(items) // 2]), items[len(items) // 2 :], strict=True)
    ),
    "prim.CreateObject": Object,
    "prim.EnumName": lambda member: member.name,
    "prim.EnumValue": lambda member: member.value,
    "aten.__is__": _is,
    "aten.__isnot__": lambda a, b: torch.sym_not(_is(a, b)),
    "aten.format": _format,
    "aten.str": _text,
}


def evaluate(machine: Machine, instruction: Instruction, operands: list[Any]) -> Any:
    name = instruction.name
    base = ".".join(name.split(".")[:2])
    if name in _DETAILED:
        return _DETAILED[name](instruction.detail, *operands)
    if name in ("aten.eq.enum", "aten.ne.enum"):
        return (operands[0] is operands[1]) == (base == "aten.eq")
    if base in _PLAIN:
        return _PLAIN[base](*operands)
    if base == "aten._unwrap_optional":
        machine.check(torch.sym_not(_is(operands[0], None)), "an optional not to be None")
        return _present(operands[0])
    if any(isinstance(operand, Maybe) for operand in operands):
        raise UnsupportedError("whether an argument is None depends on data")
    for family in (containers, tensors, numbers):
        if (result := family.evaluate(machine, name, base, operands)) is not NotImplemented:
            return result
    # An op without a result is there for its effect, such as writing a file, which must not happen now.
    if (operator := find_operator(name)) is None or not operator._schema.returns:
        raise UnsupportedError("this op of TorchScript is not supported")
    return operator(*(rows.spell_out(x) if isinstance(x, list) else settled(x) for x in operands))


def _constant(value: Any) -> Any:
    """A container is made anew each time."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_constant, value))
    return dict(value) if isinstance(value, dict) else value


def _enter(kind: str, _: Any) -> None:
    if not kind.endswith((".no_grad", ".enable_grad", ".record_function")):
        raise UnsupportedError(f"`with` is not supported on a {kind.removeprefix('__torch__.')}")


def _is_instance(value: Any, type_: Any) -> bool:
    kind, parts = type_.kind(), type_.containedTypes()
    if isinstance(value, Maybe):
        raise UnsupportedError("the type of its argument depends on data")
    if kind in ("OptionalType", "UnionType"):
        return (value is None and kind == "OptionalType") or any(_is_instance(value, part) for part in parts)
    if kind in ("ListType", "AnyListType"):
        return isinstance(value, list) and all(_is_instance(x, part) for x in rows.spell_out(value) for part in parts)
    if kind in ("TupleType", "AnyTupleType"):
        fits = isinstance(value, tuple) and (kind == "AnyTupleType" or len(value) == len(parts))
        return fits and all(map(_is_instance, value, parts))
    if kind == "DictType":
        return type(value) is dict and all(all(map(_is_instance, pair, parts)) for pair in value.items())
    if kind in _NUMBER_KINDS:
        return number_type(value) is _NUMBER_KINDS[kind]
    classes = {"TensorType": torch.Tensor | Box, "StringType": str, "NoneType": type(None), "EnumType": enum.Enum}
    with contextlib.suppress(KeyError):
        return isinstance(value, classes[kind])
    raise UnsupportedError(f"a test for the type {type_} is not supported")


def _refuse(reason: str) -> Callable[..., Any]:
    def refuse(detail: str, *_: Any) -> None:
        raise UnsupportedError(reason.format(detail))

    return refuse


_DETAILED: dict[str, Callable[..., Any]] = {
    "prim.Constant": _constant,
    "tensor.literal": _constant,
    "prim.GetAttr": lambda name, owner: owner[name],
    "prim.SetAttr": lambda name, owner, value: owner.update({name: value}),
    "prim.Enter": _enter,
    "prim.isinstance": lambda types, value: any(_is_instance(value, type_) for type_ in types),
    "prim.ConstantChunk": lambda settings, x: unboxed(x).chunk(*settings),
    "prim.PythonOp": _refuse("it calls the Python function {}, which is no part of the TorchScript"),
    "aten.to_mkldnn": _refuse("oneDNN's layouts are not supported; give the module without optimize_for_inference"),
    **dict.fromkeys((f"aten.{kind}.data" for kind in KINDS), _refuse("packed sequences are not supported; pad them")),
    "prim.CallMethod": _refuse("the method {} belongs to an interface or to a C++ class"),
}
