"""torch's symbolic sizes and guards, as our formulas."""

import ast
import keyword
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import sympy
import torch
from torch.export.graph_signature import InputKind

from confluir.errors import UnsupportedError
from confluir.formula import Size, Symbol, ceildiv, from_ast, is_nonnegative, maximum, minimum, product
from confluir.frontends.torch.dynamic import Request
from confluir.runtime.signature import Guard

_FUNCTIONS: dict[str, Callable[[Size, Size], Size]] = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": maximum,
    "Min": minimum,
    "CeilDiv": ceildiv,
}


class SizeTable:
    """A symbol of ours for each of torch's; dimensions that the user named alike share one."""

    def __init__(self, program: Any, names: Sequence[str], requests: Sequence[Request] | None) -> None:
        nodes = {node.name: node for node in program.graph.nodes}
        specs = [spec for spec in program.graph_signature.input_specs if spec.kind is InputKind.USER_INPUT]
        self.names = list(names)
        self.inputs = [nodes[spec.arg.name] for spec in specs if not hasattr(spec.arg, "value")]
        self.examples: dict[str, int] = {}
        self.allowed: dict[str, int] = {}  # the least value that the user asked to be able to pass
        self._label: dict[sympy.Symbol, str] = {}
        self._ranges: dict[str, tuple[int, int | None]] = {}
        self._extra_guards: list[Callable[[], Guard]] = []

        found = [
            (variable, size, requests[position] if requests else Request(), dim)
            for position, node in enumerate(self.inputs)
            for dim, size in enumerate(sizes_of(node))
            if isinstance(size, torch.SymInt)
            for variable in size.node.expr.free_symbols
        ]
        for variable, size, request, dim in found:
            if (name := request.name(dim)) and (size.node.expr == variable or hasattr(request.dims[dim], "root")):
                old = self._label.setdefault(variable, _identifier(name))
                self._label.update({v: old for v, label in self._label.items() if label == _identifier(name)})
        for variable, size, request, dim in found:
            label = self._label.setdefault(variable, str(variable))
            environment = size.node.shape_env
            limits = program.range_constraints.get(variable) or environment.var_to_range[variable]
            low, high = self._ranges.get(label, (0, None))
            highs = [int(bound) for bound in (high, limits.upper) if bound is not None and bound < 1 << 62]
            traced_low = int(environment.var_to_range[variable].lower) if requests else int(limits.lower)
            # An exported program accepts 1 where it says 2, and there is no source to check that against.
            least = min(traced_low, 1) if requests is None and traced_low <= 2 else traced_low
            self._ranges[label] = max(low, least, request.least(dim)), min(highs, default=None)
            self.allowed[label] = max(self.allowed.get(label, 0), request.least(dim))
            hint = environment.backed_var_to_val.get(variable)
            self.examples[label] = max(self._ranges[label][0], 1) if hint is None else int(hint)

    def symbol(self, label: str) -> Symbol:
        return Symbol(label, *self._ranges[label])

    def admit(self, lows: Mapping[str, int]) -> None:
        """Widen the ranges to take in small sizes that were found to work."""
        self._ranges.update({label: (low, self._ranges[label][1]) for label, low in lows.items()})

    def forbid_together(self, labels: Sequence[str]) -> None:
        message = f"{', '.join(labels)} not all to be 1, where the source takes another path"
        self._extra_guards.append(
            lambda: Guard(maximum(*(self.symbol(label).formula for label in labels)) - 2, message)
        )

    def convert(self, size: Any) -> Size:
        """Raises KeyError for a size that depends on data."""
        expression = size.node.expr if isinstance(size, torch.SymInt) else size
        if isinstance(expression, int | sympy.Integer):
            return int(expression)
        if isinstance(expression, sympy.Symbol):
            return self.symbol(self._label[expression]).formula
        if type(expression).__name__ in ("Pow", "PowByNatural") and expression.args[1].is_Integer:
            return product([self.convert(expression.args[0])] * int(expression.args[1]))
        return reduce(_FUNCTIONS[type(expression).__name__], map(self.convert, expression.args))

    def guards(self, exported: Any, locals_of: Callable[[Sequence[Any]], Mapping[str, Any]]) -> tuple[Guard, ...]:
        """What the trace assumed about sizes. Only its source text survives saving, so that is what we read."""
        scope = locals_of([node.meta["val"] for node in self.inputs]) if exported._guards_code else {}
        guards = [make() for make in self._extra_guards]
        for code in exported._guards_code:
            tree = ast.parse(code, mode="eval").body
            try:
                condition = from_ast(tree, lambda node: self.convert(_look_up(node, scope)))
            except (KeyError, AttributeError, TypeError) as error:
                raise UnsupportedError(f"the trace assumes {code}, which is no formula of integer sizes") from error
            if not is_nonnegative(condition):
                guards.append(Guard(condition, ast.unparse(_Renamer(self, scope).visit(tree))))
        return tuple(guards)


def sizes_of(node: Any) -> list[Any]:
    value = node.meta["val"]
    return list(value.shape) if isinstance(value, torch.Tensor) else [value]


class _Renamer(ast.NodeTransformer):
    def __init__(self, table: SizeTable, scope: Mapping[str, Any]) -> None:
        self._table, self._scope = table, scope

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        return ast.parse(str(self._table.convert(_look_up(node, self._scope))), mode="eval").body


def _look_up(node: ast.expr, scope: Mapping[str, Any]) -> Any:
    """The value of a path such as `L['x'][0].size()[1]`."""
    match node:
        case ast.Name(id="L"):
            return scope
        case ast.Subscript(value=value, slice=ast.Constant(value=key)):
            return _look_up(value, scope)[key]
        case ast.Call(func=ast.Attribute(value=value, attr="size" | "stride" | "storage_offset" as name), args=[]):
            return getattr(_look_up(value, scope), name)()
        case ast.Attribute(value=value, attr=name):
            return getattr(_look_up(value, scope), name)
    raise KeyError(ast.unparse(node))


def _identifier(name: str) -> str:
    """Formulas are stored as Python expressions, so other characters are spelled out, keeping names distinct."""
    spelled = re.sub(r"[^A-Za-z0-9_]", lambda match: f"_x{ord(match[0]):x}", name)
    reserved = keyword.iskeyword(spelled) or spelled in ("min", "max") or re.fullmatch(r"s\d+|[^A-Za-z].*|", spelled)
    return f"dim_{spelled}" if reserved else spelled
