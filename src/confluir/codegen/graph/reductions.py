"""The ops that may combine the terms of a reduction in any order."""

import math

from confluir.codegen.graph.expr import Constant
from confluir.codegen.graph.folding import constant
from confluir.codegen.graph.ops import Op
from confluir.dtypes import DType

SUMMED_STEPS = 256  # a float sum starts afresh after this many terms, which keeps its error small


def identity(combine: Op, dtype: DType) -> Constant | None:
    """The value that `combine` leaves every other one unchanged with; None if it is no such op."""
    all_ones, most = (1 if dtype.bits == 1 else -1), (1 << (dtype.bits - 1)) - 1
    value = {
        **dict.fromkeys((Op.ADDF, Op.ADDI, Op.ORI, Op.XORI, Op.MAXUI), 0),
        **dict.fromkeys((Op.MULF, Op.MULI), 1),
        **dict.fromkeys((Op.ANDI, Op.MINUI), all_ones),
        **dict.fromkeys((Op.MAXNUMF, Op.MINNUMF), math.nan),
        Op.MAXIMUMF: -math.inf,
        Op.MINIMUMF: math.inf,
        Op.MAXSI: 1 if dtype.bits == 1 else -most - 1,
        Op.MINSI: most,
    }.get(combine)
    return None if value is None else constant(value, dtype)
