"""Computes one of torch's symbolic expressions with Python's operators, on numbers or on what traces them."""

import math
from collections.abc import Sequence
from typing import Any

import sympy
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis


class _Operators(PythonReferenceAnalysis):
    """torch's own class leaves these two to sympy."""

    @staticmethod
    def trunc_to_int(x: Any, _: Any) -> Any:
        return math.trunc(x)

    @staticmethod
    def int_truediv(a: Any, b: Any) -> Any:
        return a / b


def evaluate(expression: sympy.Basic, symbols: Sequence[sympy.Symbol], *values: Any) -> Any:
    return sympy_interp(_Operators, dict(zip(symbols, values, strict=True)), expression)
