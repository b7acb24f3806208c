"""Arguments and results, between Python and the types that a TorchScript function declares."""

import inspect
import re
from collections import namedtuple
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch

from confluir.errors import InputError, UnsupportedError
from confluir.frontends.torchscript import rows
from confluir.frontends.torchscript.slots import is_object
from confluir.frontends.torchscript.values import UNKNOWN_TEXT, Maybe, Object, number_type, settled, unboxed

_Parameter = inspect.Parameter
_NUMBERS = {
    "IntType": [torch.int64, torch.bool],
    "BoolType": [torch.bool],
    "FloatType": [torch.float64, torch.int64],
    "NumberType": [torch.float64, torch.int64, torch.bool],
}
_CLASSES: dict[str, Any] = {"TensorType": torch.Tensor, "StringType": str, "NoneType": type(None)}


def parameters_of(script: Any) -> list[Any]:
    return script.schema.arguments[1 if hasattr(script, "owner") else 0 :]


def python_signature(script: Any) -> inspect.Signature:
    def parameter(argument: Any) -> _Parameter:
        kind = _Parameter.KEYWORD_ONLY if argument.kwarg_only else _Parameter.POSITIONAL_OR_KEYWORD
        default = argument.default_value if argument.has_default_value() else _Parameter.empty
        return _Parameter(re.sub(r"\W|^(?=\d)", "_", argument.name), kind, default=default)

    return inspect.Signature(list(map(parameter, parameters_of(script))))


def taken(value: Any, type_: Any, name: str) -> Any:
    """As TorchScript takes an argument: containers are copied, and an int may stand for a float."""
    kind, parts = type_.kind(), type_.containedTypes()
    if kind == "OptionalType":
        return None if value is None else taken(value, parts[0], name)
    if kind == "ListType" and isinstance(value, Sequence) and not isinstance(value, str):
        return [taken(x, parts[0], f"{name}[{at}]") for at, x in enumerate(value)]
    if kind == "TupleType" and isinstance(value, list | tuple) and len(value) == len(parts):
        return tuple(taken(x, parts[at], f"{name}[{at}]") for at, x in enumerate(value))
    if kind == "DictType" and isinstance(value, Mapping):
        return {taken(key, parts[0], name): taken(x, parts[1], f"{name}[{key!r}]") for key, x in value.items()}
    if number_type(value) in _NUMBERS.get(kind, ()):
        return torch.sym_float(value) if kind == "FloatType" else +value if kind == "IntType" else value
    if kind == "DeviceObjType" and isinstance(value, str | torch.device):
        return torch.device(value)
    if kind in ("AnyType", "UnionType", "EnumType", "ClassType") or isinstance(value, _CLASSES.get(kind, ())):
        return _untyped(value)
    came = "Tensor" if isinstance(value, torch.Tensor) else type(value).__name__
    raise InputError(f"input {name!r}: expected {type_}, got {came}")


def _untyped(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_untyped, value))
    if isinstance(value, dict):
        return {key: _untyped(part) for key, part in value.items()}
    return Object(_untyped(vars(value))) if is_object(value) else value


def returned(value: Any, type_: Any) -> Any:
    """`type_` is None inside a value of type Any."""
    if isinstance(value, Maybe):
        raise UnsupportedError("whether a result is None depends on data")
    if isinstance(value, Object):
        raise UnsupportedError(f"a result is a {type_ or 'TorchScript object'}; return a tuple, list or dict instead")
    if isinstance(value, str) and UNKNOWN_TEXT in value:
        raise UnsupportedError("a result is a string that depends on the inputs")
    kind = type_.kind() if type_ else None
    if kind == "OptionalType":
        return returned(value, type_.getElementType())
    parts = type_.containedTypes() if kind in ("ListType", "TupleType", "DictType") else [None]
    if isinstance(value, list):
        return [returned(x, parts[0]) for x in rows.spell_out(value)]
    if isinstance(value, dict):
        return {key: returned(x, parts[-1]) for key, x in value.items()}
    if isinstance(value, tuple):
        items = [returned(x, parts[at] if kind == "TupleType" else None) for at, x in enumerate(value)]
        is_named = kind == "TupleType" and type_.str().startswith("NamedTuple(") and "[" not in type_.annotation_str
        return _named_tuple(type_.annotation_str, type_.str())(*items) if is_named else tuple(items)
    return settled(unboxed(value))


@cache
def _named_tuple(name: str, printed: str) -> Any:
    """Only the printed type, `NamedTuple(a : Tensor, b : (int, int))`, has the names of the fields."""
    fields, count = printed.removeprefix("NamedTuple(")[:-1], 1
    while count:
        fields, count = re.subn(r"\([^()]*\)", "", fields)
    return namedtuple(name.rpartition(".")[2], re.findall(r"(\w+) :", fields))
