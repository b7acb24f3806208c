"""torch's symbolic sizes and conditions, as our formulas. A condition holds when its formula is nonnegative."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import sympy

from confluir.formula import Size, ceildiv, is_equal, is_unequal, maximum, minimum, product

_FUNCTIONS: dict[str, Callable[[Size, Size], Size]] = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("Max", "Or"), maximum),
    **dict.fromkeys(("Min", "And"), minimum),
    "Add": operator.add,
    "Mul": operator.mul,
    "CeilDiv": ceildiv,
    "Equality": is_equal,
    "Unequality": is_unequal,
    "GreaterThan": lambda a, b: a - b,
    "StrictGreaterThan": lambda a, b: a - b - 1,
    "LessThan": lambda a, b: b - a,
    "StrictLessThan": lambda a, b: b - a - 1,
}


def to_formula(expression: Any, meaning: Callable[[sympy.Symbol], Size]) -> Size:
    """Raises KeyError for what is no formula of integer sizes."""
    if isinstance(expression, int | sympy.Integer):
        return int(expression)
    if isinstance(expression, sympy.Symbol):
        return meaning(expression)
    name = type(expression).__name__
    if name in ("Pow", "PowByNatural") and expression.args[1].is_Integer and expression.args[1] >= 0:
        return product([to_formula(expression.args[0], meaning)] * int(expression.args[1]))
    if name == "Not":
        return -1 - to_formula(expression.args[0], meaning)
    return reduce(_FUNCTIONS[name], (to_formula(argument, meaning) for argument in expression.args))
