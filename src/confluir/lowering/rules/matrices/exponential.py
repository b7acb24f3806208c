"""The matrix exponential, by scaling and squaring a Taylor polynomial."""

import math

from confluir import dtypes
from confluir.formula import Size
from confluir.ir import ops
from confluir.ir.tensor import Tensor, as_tensor, emit
from confluir.lowering.registry import complex_rule
from confluir.lowering.rules.matrices.parts import identity_like, largest, precise, sweep, until_settled

_DEGREE = 18  # 1 / 19! is below the rounding of f64
_MAX_SQUARINGS = 1024


@complex_rule("aten.linalg_matrix_exp")
def matrix_exp(a: Tensor) -> Tensor:
    if a.numel == 0 or a.shape[-1] == 1:
        return a.exp()
    norm = largest(abs(precise(a)).sum(-2, keepdim=True), -1)
    halvings = ops.maximum(emit("ceil", emit("log2", norm)), 0).where(norm < math.inf, 0)
    small, one = precise(a) * emit("exp2", -halvings), identity_like(precise(a))

    def horner(number: Size, total: Tensor) -> list[Tensor]:
        return [one + small @ total / as_tensor(_DEGREE - number, dtypes.float64)]

    def square(x: Tensor, left: Tensor) -> tuple[Tensor, list[Tensor]]:
        return (left > 1).sum() > 0, [(x @ x).where(left > 0, x), left - 1]

    result, _ = until_settled(_MAX_SQUARINGS, square, *sweep(_DEGREE, horner, one), halvings)
    return result.where(norm < math.inf, math.nan).to(a.dtype)
