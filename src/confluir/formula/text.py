"""Formulas and conditions from Python expressions.

A condition is a formula that holds when it is nonnegative, so `and` is `min` and `or` is `max`.
"""

import ast
import keyword
import operator
import re
from collections.abc import Callable, Mapping
from functools import reduce

from confluir.formula.algebra import Size, maximum, minimum
from confluir.formula.indexing import product

_MAX_EXPONENT = 16


def is_equal(a: Size, b: Size) -> Size:
    return minimum(a - b, b - a)


def is_unequal(a: Size, b: Size) -> Size:
    return maximum(a - b - 1, b - a - 1)


_BINARY: dict[type, Callable[[Size, Size], Size]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Eq: is_equal,
    ast.NotEq: is_unequal,
    ast.GtE: lambda a, b: a - b,
    ast.Gt: lambda a, b: a - b - 1,
    ast.LtE: lambda a, b: b - a,
    ast.Lt: lambda a, b: b - a - 1,
    ast.And: minimum,
    ast.Or: maximum,
}


def parse(text: str, names: Mapping[str, Size]) -> Size:
    """The inverse of `str`. Raises ValueError for anything but integer arithmetic on `names`."""

    def leaf(node: ast.expr) -> Size:
        if isinstance(node, ast.Name) and node.id in names:
            return names[node.id]
        raise ValueError(f"{ast.unparse(node)!r} is not a size")

    try:
        return from_ast(ast.parse(text, mode="eval").body, leaf)
    except SyntaxError as error:
        raise ValueError(f"{text!r} is not a formula") from error


def from_ast(node: ast.expr, leaf: Callable[[ast.expr], Size]) -> Size:
    """Convert arithmetic, comparisons and logic; `leaf` is asked about everything else."""
    match node:
        case ast.Constant(value=int(value)):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -from_ast(operand, leaf)
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return -1 - from_ast(operand, leaf)
        case ast.BinOp(left=left, op=ast.Pow(), right=ast.Constant(value=int(power))) if 0 <= power <= _MAX_EXPONENT:
            return product([from_ast(left, leaf)] * power)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _BINARY:
            return _BINARY[type(op)](from_ast(left, leaf), from_ast(right, leaf))
        case ast.Compare(left=left, ops=[comparison], comparators=[right]) if type(comparison) in _BINARY:
            return _BINARY[type(comparison)](from_ast(left, leaf), from_ast(right, leaf))
        case ast.BoolOp(op=logic, values=values):
            return reduce(_BINARY[type(logic)], (from_ast(value, leaf) for value in values))
        case ast.Call(func=ast.Name(id="min" | "max" as name), args=[_, *_] as args):
            return reduce(minimum if name == "min" else maximum, (from_ast(arg, leaf) for arg in args))
    return leaf(node)


def identifier(name: str) -> str:
    """Formulas are stored as Python expressions, so other characters are spelled out, keeping names distinct."""
    spelled = re.sub(r"[^A-Za-z0-9_]|_(?=x[0-9a-f]+_)", lambda match: f"_x{ord(match[0]):x}_", name)
    reserved = keyword.iskeyword(spelled) or re.fullmatch(r"min|max|[su]\d+|dim_.*|[^A-Za-z].*|", spelled)
    return f"dim_{spelled}" if reserved else spelled
