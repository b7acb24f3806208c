"""What a trace assumed about sizes. Only the source text of that survives saving, so that is what we read."""

import ast
import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch

from confluir.errors import UnsupportedError
from confluir.formula import Size, from_ast, is_nonnegative, minimum
from confluir.formula.scaling import scale
from confluir.frontends.dynamic import sizes_of
from confluir.frontends.torch.sizes.table import SizeTable
from confluir.runtime.signature import Guard

_DECOMPOSITIONS = "_decomp/decompositions.py"


def assume_guards(sizes: SizeTable, program: Any, traced: Mapping[str, Any]) -> None:
    """`traced` holds the arguments, under the names that the guards use."""
    for code in program._guards_code:
        code = code.replace("torch.sym_min(", "min(").replace("torch.sym_max(", "max(")  # as torch 2.14 has them
        sizes.assume(_guard(code, _TracedArguments(sizes, traced)))


def assume_guards_of_decompositions(sizes: SizeTable) -> None:
    """Some of torch's decompositions branch on sizes. The other guards from that stage only concern strides."""
    symbolic = [size for node in sizes.inputs for size in sizes_of(node.meta["val"]) if isinstance(size, torch.SymInt)]
    for guard in symbolic[0].node.shape_env.guards if symbolic else ():
        if getattr(guard.sloc.framework_loc, "filename", "").endswith(_DECOMPOSITIONS):
            with contextlib.suppress(KeyError):  # it is about a size that depends on data
                sizes.convert(guard.expr)
                sizes.assume(partial(_spelled_out, sizes, guard.expr))


def _spelled_out(sizes: SizeTable, condition: Any) -> Guard:
    formula = sizes.convert(condition)
    return Guard(formula, f"{formula} >= 0")


@dataclass(frozen=True)
class _TracedArguments(ast.NodeTransformer):
    """As a transformer, puts our formulas in the place of torch's paths to sizes."""

    sizes: SizeTable
    values: Mapping[str, Any]

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        return ast.parse(str(self.sizes.convert(self.look_up(node))), mode="eval").body

    def read(self, tree: ast.expr, exactness: list[Size]) -> Size:
        """Adds to `exactness` what it takes for a size that was scaled by a float to be a formula."""

        def leaf(node: ast.expr) -> Size:
            if (scaling := _scaling(node)) is None:
                return self.sizes.convert(self.look_up(node))
            operand, sign, times, over = scaling
            result, condition = scale(self.read(operand, exactness), sign * times, over)
            exactness.append(condition)
            return sign * result

        return from_ast(tree, leaf)

    def look_up(self, node: ast.expr) -> Any:
        """The value of a path such as `L['x'][0].size()[1]`."""
        match node:
            case ast.Name(id="L"):
                return self.values
            case ast.Subscript(value=value, slice=ast.Constant(value=key)):
                return self.look_up(value)[key]
            case ast.Call(func=ast.Attribute(value=value, attr="size" | "stride" | "storage_offset" as name), args=[]):
                return getattr(self.look_up(value), name)()
            case ast.Attribute(value=value, attr=name):
                return getattr(self.look_up(value), name)
        raise KeyError(ast.unparse(node))


def _guard(code: str, arguments: _TracedArguments) -> Callable[[], Guard]:
    def make() -> Guard:
        tree = ast.parse(code, mode="eval").body
        exactness: list[Size] = []
        try:
            message = ast.unparse(arguments.visit(ast.parse(code, mode="eval")))
        except (KeyError, AttributeError, TypeError):
            message = code
        try:
            condition = arguments.read(tree, exactness)
        except (KeyError, AttributeError, TypeError) as error:
            raise UnsupportedError(f"the trace assumes {message}, which is no formula of integer sizes") from error
        inexact = [margin for margin in exactness if not is_nonnegative(margin)]
        return Guard(reduce(minimum, inexact, condition), message + ", free of rounding error" * bool(inexact))

    return make


def _scaling(node: ast.expr) -> tuple[ast.expr, int, float, float] | None:
    """For `math.trunc(0.5 * size)` and the like: the size, -1 if it rounds up or else 1, the factor and the divisor."""
    match node:
        case ast.Call(func=ast.Attribute(attr="trunc" | "floor" | "ceil" as rounding), args=[scaled]):
            sign = -1 if rounding == "ceil" else 1
        case _:
            return None
    match scaled:
        case ast.BinOp(left=ast.Constant(value=float(times)), op=ast.Mult(), right=size):
            return _without_float(size), sign, times, 1
        case ast.BinOp(left=size, op=ast.Div(), right=ast.Constant(value=int(over) | float(over))):
            return _without_float(size), sign, 1, over
    return None


def _without_float(node: ast.expr) -> ast.expr:
    return node.args[0] if isinstance(node, ast.Call) and ast.unparse(node.func) == "torch.sym_float" else node
