"""What the special functions share."""

from collections.abc import Callable, Sequence
from functools import wraps

from confluir import dtypes
from confluir.ir.tensor import Operand, Tensor, as_tensor, result_type


def in_f64(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @wraps(function)
    def converted(*operands: Operand) -> Tensor:
        dtype = result_type(*operands, 1.0)
        return function(*(as_tensor(x, dtype).to(dtypes.float64) for x in operands)).to(dtype)

    return converted


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The sum of `coefficients[k] * x ** k`."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total
