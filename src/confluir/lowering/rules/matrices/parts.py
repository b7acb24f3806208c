"""What the factorizations share: pieces of matrices, and loops that can carry complex tensors."""

from collections.abc import Callable, Sequence

from confluir import dtypes
from confluir.dtypes import DType
from confluir.formula import Size
from confluir.ir import control, ops, shapes
from confluir.ir.tensor import Tensor, emit
from confluir.lowering.complex.value import Complex, conj, flattened, regrouped, square_of_abs
from confluir.lowering.own_kernels import has_own_kernels

_LEAST_BLOCK = 32
_LEAST_KERNEL_BLOCK = 512  # a kernel without pivots is as fast as a product while its matrix stays in the caches
_MOST_BLOCKS = 16  # each adds loops to compile


def has_kernel(*matrices: Tensor) -> bool:
    """Whether `confluir.eliminate` can take the place of a sweep."""
    return has_own_kernels() and not any(isinstance(x, Complex) or x.numel == 0 for x in matrices)


def block_for(count: Size, least: int = _LEAST_BLOCK) -> int | None:
    """The size down to which a matrix is halved, so that products do most of the work; None if it is left whole."""
    if not isinstance(count, int) or count <= 2 * least:
        return None
    return max(least, -(-count // _MOST_BLOCKS))


def triangular_block(a: Tensor, *others: Tensor) -> int | None:
    return block_for(a.shape[-1], _LEAST_KERNEL_BLOCK if has_kernel(a, *others) else _LEAST_BLOCK)


def half_of(count: Size, block: int | None) -> int:
    """The size of the first part, in whole blocks, so that the parts share their code; 0 for a single block."""
    return 0 if block is None else -(-int(count) // block) // 2 * block


def cut(x: Tensor, dim: int, first: Size) -> tuple[Tensor, Tensor]:
    return x.narrow(dim, 0, first), x.narrow(dim, first, x.shape[dim] - first)


def precise(x: Tensor) -> Tensor:
    return x.to(dtypes.promote(x.dtype, dtypes.float64))


def adjoint(a: Tensor) -> Tensor:
    return conj(a).transpose(-1, -2)


def entry(x: Tensor, dim: int, position: Size) -> Tensor:
    """One row (`dim` is -2) or column (-1), which keeps its dimension."""
    return x.narrow(dim, position, 1).reshape(shapes.replaced(x.shape, x.axis(dim), 1))


def grid(a: Tensor) -> tuple[Tensor, Tensor]:
    """The number of each row and of each column."""
    return ops.positions(a, -2), ops.positions(a, -1)


def diagonal(a: Tensor) -> Tensor:
    return emit("diagonal", a, 0, -2, -1)


def identity(batch: Sequence[Size], rows: Size, columns: Size, dtype: DType) -> Tensor:
    return (ops.arange(rows).unsqueeze(1) == ops.arange(columns)).to(dtype).expand([*batch, rows, columns])


def identity_like(a: Tensor) -> Tensor:
    return identity(a.shape[:-2], a.shape[-2], a.shape[-2], a.dtype)


def batched_like(x: Tensor, a: Tensor) -> Tensor:
    return x.expand([*shapes.broadcast(x.shape[:-2], a.shape[:-2]), *x.shape[-2:]])


def largest(x: Tensor, dims: int | Sequence[int]) -> Tensor:
    """The largest magnitude, or 1 if there is none: what to divide by so that squares stay in range."""
    peak = ops.peak(abs(x), dims, keepdim=True)
    return peak.where(~(peak <= 0), 1)


def length(x: Tensor, dim: int) -> Tensor:
    scale = largest(x, dim)
    scale = scale.where(~ops.isinf(scale), 1)
    return square_of_abs(x / scale).sum(dim, keepdim=True).sqrt() * scale


def first_failure(fails: Tensor) -> Tensor:
    """LAPACK's `info`: where `fails` is first set along its last dimension, counting from 1; or 0."""
    count = fails.shape[-1]
    first = ops.pad((ops.positions(fails, -1) + 1).where(fails, count + 1) - count - 1, [0], [1]).amin(-1) + count + 1
    return first.where(first <= count, 0).to(dtypes.int32)


def require_success(info: Tensor, problem: str) -> None:
    control.check((info != 0).sum() == 0, problem)


def sweep(count: Size, step: Callable[..., Sequence[Tensor]], *initial: Tensor) -> list[Tensor]:
    """`carried = step(k, *carried)` for each k below `count`."""
    if all(x.numel == 0 for x in initial):
        return list(initial)
    parts = control.repeat(count, lambda k, parts: flattened(step(k, *regrouped(parts, initial))), flattened(initial))
    return regrouped(parts, initial)


def until_settled(limit: int, step: Callable[..., tuple[Tensor, Sequence[Tensor]]], *initial: Tensor) -> list[Tensor]:
    """`again, carried = step(*carried)`, at least once and at most `limit` times."""

    def body(_: object, parts: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        again, following = step(*regrouped(parts, initial))
        return again, flattened(following)

    return regrouped(control.loop_while(True, body, flattened(initial), limit), initial)
