"""The ops that may combine the terms of a reduction in any order."""

import math

from confluir.codegen.graph.expr import Expr, constant
from confluir.dtypes import DType

SUMMED_STEPS = 256  # a float sum starts afresh after this many terms, which keeps its error small


def identity(combine: str, dtype: DType) -> Expr | None:
    """The value that `combine` leaves every other one unchanged with; None if it is no such op."""
    all_ones, most = (1 if dtype.bits == 1 else -1), (1 << (dtype.bits - 1)) - 1
    value = {
        **dict.fromkeys(("addf", "addi", "ori", "xori", "maxui"), 0),
        **dict.fromkeys(("mulf", "muli"), 1),
        **dict.fromkeys(("andi", "minui"), all_ones),
        **dict.fromkeys(("maxnumf", "minnumf"), math.nan),
        "maximumf": -math.inf,
        "minimumf": math.inf,
        "maxsi": 1 if dtype.bits == 1 else -most - 1,
        "minsi": most,
    }.get(combine.removeprefix("arith."))
    return None if value is None else constant(value, dtype)
