"""Products of tensors. Each contraction becomes one matrix product."""

from typing import Any

from confluir import formula
from confluir.errors import Error
from confluir.lowering.composites import einsum as contraction
from confluir.pi.core.arguments import require_rank, require_tensor
from confluir.pi.core.errors import OperandError, require
from confluir.pi.core.ops import aten
from confluir.pi.core.sizes import demand_equal
from confluir.pi.core.symbolic import is_integer, wrap
from confluir.pi.core.tensor import Tensor


def _same_size(a: formula.Size, b: formula.Size) -> formula.Size:
    demand_equal(b, a, "a size that two dimensions share")
    return a


_TENSORS = contraction.TensorKind(
    shape=lambda x: x._type.shape,
    reshape=lambda x, sizes: x.reshape([wrap(size) for size in sizes]),
    diagonal=lambda x, first, second: x.diagonal(0, first, second),
    same_size=_same_size,
)


def einsum(equation: str, *operands: Any) -> Tensor:
    require(isinstance(equation, str), "einsum: expected an equation such as 'ij,jk->ik'")
    tensors = operands[0] if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands
    try:
        return contraction.einsum(_TENSORS, equation, [require_tensor(x, "einsum") for x in tensors])
    except Error:
        raise
    except ValueError as error:
        raise OperandError(f"einsum: {error}") from None


def tensordot(a: Tensor, b: Tensor, dims: Any = 2) -> Tensor:
    ours, theirs = (range(a.ndim - dims, a.ndim), range(dims)) if is_integer(dims) else dims
    shared = {b._axis(second): f"a{a._axis(first)}" for first, second in zip(ours, theirs, strict=True)}
    left, right = [f"a{dim}" for dim in range(a.ndim)], [shared.get(dim, f"b{dim}") for dim in range(b.ndim)]
    terms = contraction.Term(_TENSORS, a, left), contraction.Term(_TENSORS, b, right)
    return contraction.sum_of_products(terms, [label for label in left + right if label not in shared.values()])


def inner(input: Tensor, other: Tensor) -> Tensor:
    return tensordot(input, other, ([-1], [-1])) if input.ndim and other.ndim else input * other


def outer(input: Tensor, vec2: Tensor) -> Tensor:
    for x in (input, vec2):
        require_rank(x, [1], "outer")
    return input.unsqueeze(1) * vec2


def kron(input: Tensor, other: Tensor) -> Tensor:
    rank = max(input.ndim, other.ndim)
    first, second = ([1] * (rank - x.ndim) + list(x.shape) for x in (input, other))
    a = input.reshape([size for own in first for size in (own, 1)])
    b = other.reshape([size for own in second for size in (1, own)])
    return (a * b).reshape([m * n for m, n in zip(first, second, strict=True)])


def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        dim = next((axis for axis, size in enumerate(input.shape) if size == 3), -1)
    for x in (input, other):
        demand_equal(x.size(dim), 3, f"cross: the size of dimension {dim}")
    return input.roll(-1, dim) * other.roll(1, dim) - input.roll(1, dim) * other.roll(-1, dim)


def matrix_power(input: Tensor, n: int) -> Tensor:
    require(n >= 0, "matrix_power: negative powers need an inverse, which is not supported")
    if n == 0:
        return aten.ones(input.shape[:-1], dtype=input.dtype).diag_embed()
    half = matrix_power(input @ input, n // 2) if n > 1 else None
    return input.clone() if half is None else half @ input if n % 2 else half
