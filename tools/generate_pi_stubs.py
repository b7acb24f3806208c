"""Write the stubs in which editors and type checkers find the functions and methods that `pi` derives."""

import inspect
import keyword
from pathlib import Path

from confluir import pi
from confluir.ir import schemas
from confluir.pi import surface

PACKAGE = Path(pi.__file__).parent

_HEADER = """# Written by tools/generate_pi_stubs.py.
# ruff: noqa
# fmt: off
# mypy: disable-error-code="overload-overlap, overload-cannot-match, override"
import builtins
from collections.abc import Sequence
from typing import Any, TypeAlias, overload

from confluir.pi.core.symbolic import Scalar, SymInt
from confluir.pi.core.tensor import Tensor

_Bool: TypeAlias = builtins.bool
_Int: TypeAlias = builtins.int | SymInt | Scalar
_Number: TypeAlias = builtins.float | SymInt | Scalar

"""
_SELF = ("input: Tensor", "self: Tensor")
_TYPES = {"Tensor": "Tensor", "bool": "_Bool", "int": "_Int", "float": "_Number", "number": "_Number", "str": "str"}


def annotation(label, kind):
    if kind.startswith("Optional["):
        return f"{annotation(label, kind[9:-1])} | None".replace("Any | None", "Any")
    if kind.startswith("List["):
        return f"Sequence[{annotation('', kind[5:-1])}]" + " | _Int" * (kind == "List[int]")
    return "Any" if label.endswith(("dtype", "layout", "memory_format")) else _TYPES.get(kind, "Any")


def from_schema(form):
    """Its parameter lists, of which a second takes sizes one by one, and its result."""
    schema, parameters = schemas.table()[form], []
    labels = [row[0] for row in schema.operands]
    for label, kind, *default in schema.operands:
        name = "input" if label == "self" and "input" not in labels else label + "_" * keyword.iskeyword(label)
        parameters.append(f"{name}: {annotation(label, kind)}" + " = ..." * bool(default))
    last = len(parameters) - schema.keyword_only
    lists = [parameters[:last] + ["*"] * bool(schema.keyword_only) + parameters[last:]]
    if last in (1, 2) and schema.operands[last - 1][1] == "List[int]":
        lists.append([*parameters[: last - 1], f"*{schema.operands[last - 1][0]}: _Int", *parameters[last:]])
    result = "Tensor" if [kind for _, kind in schema.results] == ["Tensor"] else "Any"
    return [(each, result) for each in lists]


def from_function(function):
    signature = inspect.signature(function)
    plain = signature.replace(
        parameters=[_loosened(p) for p in signature.parameters.values()], return_annotation=signature.empty
    )
    text = str(plain)[1:-1].replace("'", "")
    return [(text.split(", ") if text else [], "Tensor" if signature.return_annotation is pi.Tensor else "Any")]


def _loosened(parameter):
    kind = "Tensor" if parameter.annotation is pi.Tensor else "Any"
    return parameter.replace(
        annotation=kind, default=parameter.empty if parameter.default is parameter.empty else "..."
    )


def declarations(name, function, is_method):
    forms = getattr(function, "forms", None)
    found = [each for form in forms for each in from_schema(form)] if forms else from_function(function)
    if is_method:
        found = [(["self", *own[1:]], result) for own, result in found if not forms or own[0] in _SELF]
    lines = [f"def {name}({', '.join(own)}) -> {result}: ..." for own, result in found]
    return [part for line in lines for part in ["@overload"] * (len(lines) > 1) + [line]]


def render():
    functions = [line for name, f in sorted(surface.FUNCTIONS.items()) for line in declarations(name, f, False)]
    methods = [f"    {line}" for name, f in sorted(surface.METHODS.items()) for line in declarations(name, f, True)]
    return {
        PACKAGE / "catalog.pyi": _HEADER + "\n".join([*functions, f"__all__ = {sorted(surface.FUNCTIONS)}", ""]),
        PACKAGE / "core" / "members.pyi": _HEADER + "\n".join(["class Members:", *methods, ""]),
    }


if __name__ == "__main__":
    for path, text in render().items():
        path.write_text(text)
