"""Jacobi's rotations, on all disjoint pairs of rows at once: in round r, row i meets row (r - i) mod n."""

from collections.abc import Callable
from typing import NamedTuple

from confluir import dtypes
from confluir.formula import Size
from confluir.ir import ops
from confluir.ir.tensor import Tensor, as_tensor, emit
from confluir.lowering.complex.value import conj, phase, real, square_of_abs
from confluir.lowering.rules.matrices.parts import adjoint, diagonal, identity_like, sweep, until_settled

_MAX_SWEEPS = 60  # the convergence is quadratic, and ten are usual
_ROUNDING = 2.0**-52
_NEGLIGIBLE = 1e-40  # as the squared length of a row, where the largest element is 1


class _Rotation(NamedTuple):
    """For each row, its partner and how much of each it becomes."""

    partners: Tensor
    cosine: Tensor
    sine: Tensor
    is_needed: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return x * self.cosine.unsqueeze(-1) + emit("index_select", x, -2, self.partners) * self.sine.unsqueeze(-1)


def _of(x: Tensor, rows: Tensor) -> Tensor:
    return emit("index_select", x, -1, rows)


def _rotation(partners: Tensor, own: Tensor, coupling: Tensor, is_needed: Tensor) -> _Rotation:
    """Makes each pair's `[[own, coupling], [conj(coupling), the partner's own]]` diagonal."""
    rows = ops.positions(own, -1)
    is_needed = is_needed & (rows < partners)
    slant = (_of(own, partners) - own) / (abs(coupling) * 2)
    tangent = (ops.where(slant < 0, -1, 1) / (abs(slant) + (slant * slant + 1).sqrt())).where(is_needed, 0)
    cosine = (tangent * tangent + 1).rsqrt()
    # Both rows take the first one's numbers, since any difference in rounding would spoil the orthogonality.
    first = ops.minimum(rows, partners)
    sine = _of(phase(coupling).where(is_needed, 0) * (tangent * cosine), first)
    return _Rotation(partners, _of(cosine, first), conj(sine).where(rows != first, -sine), is_needed)


def _iterate(a: Tensor, rotate: Callable[[Tensor, Tensor], tuple[Tensor, _Rotation]]) -> list[Tensor]:
    """`a` once no rotation is needed any more, and the product of those that were."""
    count = a.shape[-2]

    def meet(number: Size, a: Tensor, basis: Tensor, changes: Tensor) -> list[Tensor]:
        partners = number - ops.arange(count)
        a, rotation = rotate(a, partners.where(partners >= 0, partners + count))
        return [a, rotation(basis), changes + rotation.is_needed.sum()]

    def all_pairs(a: Tensor, basis: Tensor) -> tuple[Tensor, list[Tensor]]:
        *following, changes = sweep(count, meet, a, basis, as_tensor(0, dtypes.int64))
        return changes > 0, following

    basis = identity_like(a)
    return [a, basis] if a.numel == 0 or count == 1 else until_settled(_MAX_SWEEPS, all_pairs, a, basis)


def diagonalize(a: Tensor) -> list[Tensor]:
    """`J @ a @ adjoint(J)`, which is diagonal, and the unitary J. `a` is Hermitian, with elements of at most 1."""

    def rotate(a: Tensor, partners: Tensor) -> tuple[Tensor, _Rotation]:
        coupling = emit("gather", a, -1, partners.unsqueeze(1).expand([*a.shape[:-1], 1])).reshape(a.shape[:-1])
        rotation = _rotation(partners, real(diagonal(a)), coupling, abs(coupling) > _ROUNDING / 8)
        rows, columns = ops.positions(a, -2), ops.positions(a, -1)
        is_cleared = (columns == partners.unsqueeze(1)) & (columns != rows)
        return rotation(adjoint(rotation(a))).where(~is_cleared, 0), rotation

    return _iterate(a, rotate)


def orthogonalize(a: Tensor) -> list[Tensor]:
    """`J @ a`, whose rows are orthogonal, and the unitary J. The elements of `a` are at most 1."""
    noise = as_tensor(a.shape[-1], dtypes.float64).sqrt() * _ROUNDING

    def rotate(a: Tensor, partners: Tensor) -> tuple[Tensor, _Rotation]:
        own, coupling = square_of_abs(a).sum(-1), (a * conj(emit("index_select", a, -2, partners))).sum(-1)
        other = _of(own, partners)
        is_needed = (abs(coupling) > (own * other).sqrt() * noise) & (ops.minimum(own, other) > _NEGLIGIBLE)
        rotation = _rotation(partners, own, coupling, is_needed)
        return rotation(a), rotation

    return _iterate(a, rotate)
