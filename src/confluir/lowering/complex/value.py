"""A complex tensor as two real ones. The functions here take real tensors too, so one rule can serve both kinds."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch_mlir import ir

from confluir.dtypes import DType
from confluir.errors import UnsupportedError
from confluir.ir import locations, ops, shapes
from confluir.ir.tensor import Operand, Tensor, as_tensor, result_type


class Complex(Tensor):
    def __init__(self, real: Operand, imag: Operand) -> None:
        dtype = result_type(real, imag)
        first, second = as_tensor(real, dtype), as_tensor(imag, dtype)
        self.shape, self.dtype = shapes.broadcast(first.shape, second.shape), dtype.complex
        self.real, self.imag = first.expand(self.shape), second.expand(self.shape)

    @property
    def value(self) -> ir.Value:
        raise UnsupportedError(f"the op at {locations.describe(ir.Location.current)} cannot pass on a complex tensor")

    def map(self, function: Callable[[Tensor], Tensor]) -> "Complex":
        return Complex(function(self.real), function(self.imag))


def real(x: Any) -> Any:
    return x.real if isinstance(x, Complex | complex) else x


def imag(x: Any) -> Any:
    """A plain 0 for what is real."""
    return x.imag if isinstance(x, Complex | complex) else 0


def as_complex(x: Any, dtype: DType) -> Complex:
    return Complex(as_tensor(real(x), dtype.real), as_tensor(imag(x), dtype.real))


def conj(x: Tensor) -> Tensor:
    return Complex(x.real, -x.imag) if isinstance(x, Complex) else x


def square_of_abs(x: Tensor) -> Tensor:
    return x.real * x.real + x.imag * x.imag if isinstance(x, Complex) else x * x


def phase(x: Tensor) -> Tensor:
    """`x / abs(x)`, and 1 for 0."""
    return (x / abs(x)).where(x != 0, 1)


def from_pairs(x: Tensor) -> Complex:
    first, second = (x.narrow(-1, part, 1).reshape(x.shape[:-1]) for part in range(2))
    return Complex(first, second)


def to_pairs(x: Complex) -> Tensor:
    """As it lies in memory."""
    return ops.cat([x.real.unsqueeze(-1), x.imag.unsqueeze(-1)], -1)


def flattened(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [part for x in tensors for part in ((x.real, x.imag) if isinstance(x, Complex) else (x,))]


def regrouped(parts: Sequence[Tensor], like: Sequence[Tensor]) -> list[Tensor]:
    """Undoes `flattened`."""
    rest: Iterator[Tensor] = iter(parts)
    return [Complex(next(rest), next(rest)) if isinstance(x, Complex) else next(rest) for x in like]
