"""Fourier transforms and eliminations as calls, which only our own code generator is ever given."""

from collections.abc import Sequence
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import func

from confluir.formula import Size
from confluir.ir.builder import active_builder
from confluir.ir.tensor import Tensor, TensorType
from confluir.lowering.linalg.loops import empty
from confluir.lowering.registry import linalg_rule

FOURIER = "confluir.fourier"  # the attribute of such a call, with the dimension and the sign
PRIMES = (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47)  # of which its length has to be made
ELIMINATE = "confluir.eliminate"  # with the method
ROUNDING = 2.0**-52  # in LU, a difference that is this much smaller than its first operand is 0


@linalg_rule(FOURIER)
def fourier(
    out: TensorType, parts: Sequence[Tensor], roots: Sequence[Tensor], dim: int, length: Size, sign: int, *_: Any
) -> Tensor:
    """The first sums of `x[j] * exp(sign * 2 pi i * j * k / length)` along `dim`.

    `parts` has the real part of `x`, and perhaps the imaginary one; `roots` has the cosine and the sine of that angle
    for each `j * k` below the length. The result has its parts in a last dimension. If it has only the real one, `x`
    ends at `length // 2`, and is real at 0 and at `length / 2`.
    """
    return _call(FOURIER, ir.DenseI64ArrayAttr.get([dim, sign]), out, [*parts, *roots], length)


@linalg_rule(ELIMINATE)
def eliminate(out: TensorType, matrices: Sequence[Tensor], method: str) -> Tensor:
    """On matrices of f64 that have one batch shape. The methods do what the sweeps in `rules/matrices` do:

    lu             L and U in one matrix, and a further column that starts with the pivots
    cholesky       the lower factor; what lies above the diagonal has no meaning
    lower, upper   solves for the first matrix, with that triangle of the second
    unit lower, unit upper   the same, with ones for its diagonal
    """
    return _call(ELIMINATE, ir.StringAttr.get(method), out, matrices)


def _call(mark: str, options: ir.Attribute, out: TensorType, tensors: Sequence[Tensor], *sizes: Size) -> Tensor:
    """The operands are the tensors, an empty one with the result's shape, and the sizes."""
    builder = active_builder.get()
    model = empty(*out).value
    operands = [*map(builder.as_builtin, tensors), model, *map(builder.index, sizes)]
    name, type_ = f"{mark}${len(builder.module.body.operations)}", ([x.type for x in operands], [model.type])
    func.FuncOp(name, type_, visibility="private", ip=ir.InsertionPoint(builder.module.body))
    call = func.CallOp([model.type], name, operands)
    call.attributes[mark] = options
    return Tensor(call.result, *out)
