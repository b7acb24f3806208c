"""Converters by op type, and what can be said of a node without converting it."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import onnx
from onnx.defs import OpSchema

from confluir.frontends.onnx import tensors
from confluir.frontends.onnx.small_types import SMALL_TYPES

Function = TypeVar("Function", bound=Callable[..., Any])

NEWEST_OPSET = 29  # a later version of an op may mean something else

_CONVERTERS: dict[str, "Converter"] = {}


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Any]
    parameters: tuple[str, ...]
    raw: bool
    small: bool
    early: bool
    only: Mapping[str, Any]


def converts(
    *op_types: str, raw: bool = False, small: bool = False, early: bool = False, only: Mapping[str, Any] = {}
) -> Callable[[Function], Function]:
    """Register the function that builds these ops. Those of another domain are named like "com.microsoft.Gelu".

    It gets the inputs by position, as tensors, with None for one that is left out. It gets each attribute that it has
    a parameter for, named in snake case, with the schema's default; a node that sets any other is refused. It may also
    ask for `version`, that of the op; `outputs`, their number up to the last that has a name; and `declared`, their
    whole number. It returns one value, or a tuple of them.

    With `raw`, it gets values as they are: arrays for constants, lists for sequences and None for an empty optional.
    With `small`, it accepts tensors of the small types, which come as `Encoded`.
    With `early`, it also serves the opsets before ONNX defined the op, as ONNX Runtime does. Those have no schema.
    `only` has the attributes of which one value is supported, and that value; ONNX Runtime writes out every default.
    """

    def register(function: Function) -> Function:
        parameters = inspect.signature(function).parameters.values()
        names = tuple(p.name for p in parameters if p.kind != p.POSITIONAL_ONLY)
        _CONVERTERS.update(dict.fromkeys(op_types, Converter(function, names, raw, small, early, only)))
        return function

    return register


def converter_for(node: onnx.NodeProto) -> Converter | None:
    return converters().get(f"{domain_of(node)}.{node.op_type}".removeprefix(".")) if "." not in node.op_type else None


def converters() -> Mapping[str, Converter]:
    return _CONVERTERS


def domain_of(item: Any) -> str:
    return "" if item.domain == "ai.onnx" else item.domain


def versions(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(item): item.version for item in imports}


@cache
def schema_of(domain: str, op_type: str, opset: int) -> OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, min(opset, (1 << 31) - 1), domain)
    except onnx.defs.SchemaError:
        return None


@cache
def parameter_name(attribute: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", attribute).lower()


def why_unsupported(
    node: onnx.NodeProto, opsets: Mapping[str, int], input_dtypes: Sequence[int | None] = ()
) -> str | None:
    """A reason that needs no shapes, if there is one. `input_dtypes` are ONNX's codes."""
    domain = domain_of(node)
    opset = opsets.get(domain, opsets.get("ai.onnx", 0) if domain == "" else 0)
    schema, converter = schema_of(domain, node.op_type, opset), converter_for(node)
    if schema is None and (converter is None or (onnx.defs.has(node.op_type, domain) and not converter.early)):
        return f"opset {opset} has no such op" if domain == "" else f"this op of the domain {domain!r} is not supported"
    if domain == "" and (
        (schema and schema.since_version > NEWEST_OPSET) or opset > max(NEWEST_OPSET, onnx.defs.onnx_opset_version())
    ):
        return f"opset {opset} is newer than {NEWEST_OPSET}, the last that is supported"
    if schema and converter is None and not (schema.has_function or schema.has_context_dependent_function):
        return "the op is not supported"
    for attribute in node.attribute:
        if converter and (reason := _why_attribute_is_unsupported(attribute, converter)):
            return reason
    for code in () if converter and converter.raw else input_dtypes:
        if code and not tensors.is_supported(code) and not (converter and converter.small and code in SMALL_TYPES):
            return f"tensors of {tensors.type_name(code)} are not supported"
    return None


def _why_attribute_is_unsupported(attribute: onnx.AttributeProto, converter: Converter) -> str | None:
    name = attribute.name
    if name not in converter.only:
        return None if parameter_name(name) in converter.parameters else f"its attribute {name!r} is not supported"
    # A reference to a function's attribute has no value yet; the node is checked again once it has one.
    if attribute.ref_attr_name:
        return None
    value = attribute.s.decode(errors="replace") if attribute.s else onnx.helper.get_attribute_value(attribute)
    supported = converter.only[name]
    return None if value == supported else f"its attribute {name!r} is only supported as {supported!r}"
