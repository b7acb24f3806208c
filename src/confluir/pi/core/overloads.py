"""Picks the overload of an op that fits a Python call, by the operand types in the schema table."""

from collections import namedtuple
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from torch_mlir import ir

from confluir import dtypes
from confluir.ir import schemas
from confluir.ir.tensor import Number, result_type
from confluir.ir.tensor import Tensor as Value
from confluir.lowering.registry import ops_with_rules
from confluir.pi.core import options
from confluir.pi.core.arguments import describe_type, require_tensor
from confluir.pi.core.errors import ArgumentError, require
from confluir.pi.core.execution import apply, assign, destination, value_of
from confluir.pi.core.sizes import size_from
from confluir.pi.core.symbolic import Scalar, SymBool, SymInt, is_integer, is_number, unwrap
from confluir.pi.core.tensor import Tensor

_SYNONYMS = {"input": "self", "axis": "dim", "keepdims": "keepdim", "shape": "size", "size": "shape"}
_DISREGARDED = ("requires_grad", "pin_memory", "non_blocking")
_OPTIONS = {"layout": options.layout, "memory_format": options.memory_format}


def call(overloads: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Exact fits come first; then numbers may stand for tensors, and tensors of one element for numbers."""
    out = kwargs.get("out")
    if out is not None and "aten.arange.start_out" not in overloads[:1]:
        return stored(out, call(overloads, args, {key: value for key, value in kwargs.items() if key != "out"}))
    for is_lenient in (False, True):
        for name in _preferred(tuple(overloads)):
            schema = schemas.table()[name]
            given = _bound(schema, args, kwargs)
            if given is not None and all(
                _fits(given[label], label, kind, is_lenient) for label, kind in _rows(given, schema)
            ):
                return _named(name, apply(name.removeprefix("aten."), *_operands(schema, given)))
    came = [_describe(value) for value in args] + [f"{key}={_describe(value)}" for key, value in kwargs.items()]
    forms = "".join(f"\n  ({signature(name)})" for name in overloads)
    raise ArgumentError(f"{overloads[0].split('.')[1]} got ({', '.join(came)}), but takes one of:{forms}\n")


def stored(out: Any, result: Any) -> Any:
    """For the argument `out`, which has to have the result's shape already."""
    if isinstance(result, tuple):
        return tuple(stored(*pair) for pair in zip(out, result, strict=True))
    return assign(require_tensor(out, "out"), result)


def signature(name: str) -> str:
    schema = schemas.table()[name]
    parts = [f"{label}: {kind}" + "".join(f" = {x!r}" for x in default) for label, kind, *default in schema.operands]
    if schema.keyword_only:
        parts.insert(-schema.keyword_only, "*")
    return ", ".join(parts)


def item(x: Tensor) -> Any:
    """The only element, as a Python number, or in a capture as a number that the program computes."""
    if x._has_data:
        return x._element("item")
    require(all(size == 1 for size in x.shape), f"item needs a tensor of one element, got {x._summary}")
    wide = x.reshape([]).to([dtypes.bool_, dtypes.int64, dtypes.float64][x.dtype.category])
    recording = destination([wide])
    assert recording is not None
    return Scalar(Number(value_of(recording, wide)))


def promoted(*operands: Any) -> dtypes.DType:
    return result_type(*(Value(None, *x._type) if isinstance(x, Tensor) else unwrap(x) for x in operands))


def widened(x: Tensor) -> Tensor:
    """In the floating-point type in which PyTorch computes on it."""
    return require_tensor(x).to(promoted(x, 1.0).wide)


@cache
def _preferred(overloads: tuple[str, ...]) -> list[str]:
    ruled = ops_with_rules()
    return sorted(overloads, key=lambda name: (name not in ruled, "hacked" in name, schemas.table()[name].is_foreign))


def _rows(given: Mapping[str, Any], schema: schemas.Schema) -> list[tuple[str, str]]:
    return [(label, kind) for label, kind, *_ in schema.operands if label in given]


def _bound(schema: schemas.Schema, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any] | None:
    labels = [row[0] for row in schema.operands]
    last = len(labels) - schema.keyword_only - 1
    takes_sizes_one_by_one = 0 <= last <= 1 and schema.operands[last][1] == "List[int]" and len(args) > last
    if takes_sizes_one_by_one and (
        len(args) > last + 1 or not (labels[last] in schema.lengths or _is_list(args[last]))
    ):
        args = [*args[:last], args[last:]]
    if len(args) > last + 1:
        return None
    given = dict(zip(labels, args, strict=False))
    for key, value in kwargs.items():
        label = key if key in labels else _SYNONYMS.get(key, key)
        if label in given or not (label in labels or key in (*_DISREGARDED, "out")):
            return None
        given[label] = value
    return given if all(len(row) > 2 or row[0] in given for row in schema.operands) else None


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and value.ndim == 1)


def _fits(value: Any, label: str, kind: str, is_lenient: bool) -> bool:
    if isinstance(value, ir.Value) or kind in ("t", "t1", "t2", "Any"):
        return True
    if kind.startswith("Optional["):
        return value is None or _fits(value, label, kind[9:-1], is_lenient)
    if kind.startswith("List["):
        if _is_list(value):
            return all(_fits(element, "", kind[5:-1], is_lenient) for element in value)
        return kind in ("List[int]", "List[float]") and _fits(value, "", kind[5:-1], is_lenient)
    if kind == "Tensor":
        return isinstance(value, Tensor) or (is_lenient and (is_number(value) or isinstance(value, np.ndarray)))
    if kind == "int" and label.endswith("dtype"):
        return options.is_dtype(value)
    if label in _OPTIONS:
        return isinstance(value, _OPTIONS[label])
    if isinstance(value, Tensor):
        is_single = value.ndim == 0 or (kind == "int" and value._type.shape == (1,))
        return is_lenient and is_single and (kind in ("number", "float") or (kind == "int" and value.dtype.is_integer))
    if kind == "int":
        return is_integer(value) or (isinstance(value, Scalar) and value.number.dtype.is_integer)
    if kind == "bool":
        return isinstance(value, bool | np.bool_ | SymBool) or (is_lenient and type(value) is int)
    if kind in ("number", "float"):
        return is_number(value)
    return isinstance(value, {"str": str, "Device": str | options.device, "Generator": ()}.get(kind, dict))


def _operands(schema: schemas.Schema, given: Mapping[str, Any]) -> list[Any]:
    peers = [given[label] for label, kind in _rows(given, schema) if "Tensor" in kind and not _is_list(given[label])]
    peers = [Tensor._holding(x) if isinstance(x, np.ndarray) else x for x in peers if x is not None]
    operands = []
    for label, kind, *default in schema.operands:
        value = given[label] if label in given else default[0]
        operands.append(
            _converted(value, label, kind, peers, schema.lengths.get(label, 1)) if label in given else value
        )
    return operands


def _converted(value: Any, label: str, kind: str, peers: Sequence[Any], length: int = 1) -> Any:
    if value is None or isinstance(value, ir.Value):
        return value
    is_optional, kind = kind.startswith("Optional["), kind[9:-1] if kind.startswith("Optional[") else kind
    if kind.startswith("List["):
        elements = value if _is_list(value) else [value] * length
        return [_converted(element, "size", kind[5:-1], peers or elements) for element in elements]
    if kind == "Tensor" and not isinstance(value, Tensor):
        if isinstance(value, np.ndarray):
            return Tensor._holding(value)
        if not any(isinstance(peer, Tensor) for peer in peers):
            raise ArgumentError(f"{label}: expected a pi.Tensor, got {describe_type(value)}")
        return apply("full", [], value, promoted(*peers))
    if kind == "Device":
        options.device(value)
        return None if is_optional else "cpu"
    if label in _OPTIONS:
        return None if is_optional else 0
    if kind == "int" and label.endswith("dtype"):
        return options.as_dtype(value)
    if isinstance(value, Tensor) and kind != "Tensor" and kind in ("int", "float", "number"):
        value = item(value)
    if kind == "int" and isinstance(value, Scalar) and label != "index":
        return size_from(value, 0) if label == "size" else size_from(value)
    if kind == "float":
        return value + 0.0 if isinstance(value, SymInt | Scalar) else float(value)
    return bool(value) if kind == "bool" else value


@cache
def _result_class(name: str) -> Any:
    fields = [field for field, _ in schemas.table()[name].results]
    return namedtuple(name.split(".")[1].lstrip("_"), fields) if len(fields) > 1 and all(fields) else None


def _named(name: str, result: Any) -> Any:
    return _result_class(name)(*result) if _result_class(name) else result


def _describe(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_describe, value[:8]))}]"
    return value._summary if isinstance(value, Tensor) else describe_type(value)
