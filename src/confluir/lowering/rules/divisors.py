"""Common divisors and multiples of integers."""

from confluir.ir import control, ops, shapes
from confluir.ir.tensor import Tensor, emit, result_type
from confluir.lowering.registry import rule


@rule("aten.gcd")
def gcd(a: Tensor, b: Tensor) -> Tensor:
    """Euclid's steps, until the last element is done."""
    dtype, shape = result_type(a, b), shapes.broadcast(a.shape, b.shape)

    def step(larger: Tensor, smaller: Tensor) -> list[Tensor]:
        is_open = smaller != 0
        return [smaller.where(is_open, larger), emit("fmod.Tensor", larger, ops.where(is_open, smaller, 1))]

    starts = [abs(x.to(dtype)).expand(shape) for x in (a, b)]
    return control.while_loop(lambda _, smaller: (smaller != 0).sum() > 0, step, starts)[0]


@rule("aten.lcm")
def lcm(a: Tensor, b: Tensor) -> Tensor:
    divisor = gcd(a, b)
    return abs(a.to(divisor.dtype) // divisor.where(divisor != 0, 1) * b.to(divisor.dtype))
