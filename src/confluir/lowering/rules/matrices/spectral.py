"""Eigenvalues of Hermitian matrices, singular values, and the pseudoinverse.

The sign of a vector is free. LAPACK's depends on its rounding, and so cannot be matched; here the largest element of
each eigenvector is positive, and so is that of the shorter vector in each singular pair.
"""

import math
from typing import Any

import numpy as np

from confluir import dtypes
from confluir.formula import is_nonnegative, maximum, minimum
from confluir.ir import control, ops
from confluir.ir.tensor import Operand, Tensor, as_tensor, emit
from confluir.lowering.complex.value import conj, phase, real
from confluir.lowering.registry import complex_rule
from confluir.lowering.rules.matrices import jacobi
from confluir.lowering.rules.matrices.lu import rows_at
from confluir.lowering.rules.matrices.parts import adjoint, diagonal, grid, identity, largest, length, precise
from confluir.lowering.rules.matrices.qr import columns_of_q, reflections


def _hermitian(a: Tensor, upper: bool = False) -> Tensor:
    """The matrix that one triangle stands for."""
    rows, columns = grid(a)
    return a.where(rows < columns if upper else rows > columns, adjoint(a).where(rows != columns, real(a)))


def _leading_phase(vectors: Tensor) -> Tensor:
    """For each row, the factor that makes its largest element positive."""
    if vectors.numel == 0:
        return as_tensor(1, vectors.dtype)
    return conj(phase(emit("gather", vectors, -1, emit("argmax", abs(vectors), -1, True))))


def _unless_infinite(x: Tensor, scale: Tensor) -> Tensor:
    return x.where((scale < math.inf).reshape(scale.shape[: x.rank]), math.nan)


@complex_rule("aten._linalg_eigh")
def eigh(a: Tensor, triangle: str, with_vectors: bool) -> list[Tensor]:
    whole = _hermitian(precise(a), triangle.upper() == "U")
    scale = largest(whole, [-2, -1])
    rotated, basis = jacobi.diagonalize(whole / scale)
    values, order = emit("sort", real(diagonal(rotated)) * scale.reshape(scale.shape[:-1]), -1, False)
    values = _unless_infinite(values, scale).to(a.dtype.real)
    if not with_vectors:
        return [values, ops.full([0], 0, a.dtype)]
    vectors = rows_at(basis, order.unsqueeze(-1))
    return [values, _unless_infinite(adjoint(vectors * _leading_phase(vectors)), scale).to(a.dtype)]


def _rotated_rows(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The singular values; orthogonal rows of those lengths, up to one factor; and the rotation that gave them."""
    control.check(ops.isnan(a).sum() == 0, "the matrix holds NaN, so it has no singular values")
    scale = largest(a, [-2, -1])
    rows, basis = jacobi.orthogonalize(a / scale)
    values, order = emit("sort", _unless_infinite(length(rows, -1) * scale, scale), -2, True)
    return values.reshape(values.shape[:-1]), rows_at(rows, order), _unless_infinite(rows_at(basis, order), scale)


def _svd_of_wide(a: Tensor, full: bool) -> list[Tensor]:
    values, rows, basis = _rotated_rows(a)
    turn = _leading_phase(basis)
    # QR and not a division, so that the rows for singular values of zero are orthonormal too.
    packed, scales = reflections(adjoint(rows * turn))
    count = a.shape[-1] if full else a.shape[-2]
    signs = ops.pad(ops.where(real(diagonal(packed)) < 0, -1, 1), [0], [count - a.shape[-2]], 1)
    return [adjoint(basis * turn), values, adjoint(columns_of_q(packed, scales, count) * signs.unsqueeze(-2))]


def _svd(a: Tensor, full: bool) -> list[Tensor]:
    height, width = a.shape[-2:]
    if is_nonnegative(width - height):
        return _svd_of_wide(a, full)
    if is_nonnegative(height - width):
        left, values, right = _svd_of_wide(adjoint(a), full)
        return [adjoint(right), values, adjoint(left)]
    # Only a call will tell which side is longer, so reduce the matrix to the rows that its shorter side allows.
    count = minimum(height, width)
    packed, scales = reflections(a)
    left, values, right = _svd_of_wide(emit("triu", packed.narrow(-2, 0, count), 0), full)
    if full:
        rest = identity([], height, height, a.dtype).where(ops.arange(height) >= count, 0)
        left = ops.pad(left, [0, 0], [height - count] * 2) + rest
    return [columns_of_q(packed, scales, left.shape[-2]) @ left, values, right]


@complex_rule("aten._linalg_svd")
def svd(a: Tensor, full: bool, with_vectors: bool, *_: Any) -> list[Tensor]:
    if with_vectors:
        left, values, right = _svd(precise(a), full)
        return [left.to(a.dtype), values.to(a.dtype.real), right.to(a.dtype)]
    height, width = a.shape[-2:]
    values, nothing = (
        _rotated_rows(precise(a if is_nonnegative(width - height) else adjoint(a)))[0],
        ops.full([0], 0, a.dtype),
    )
    return [nothing, values.narrow(-1, 0, minimum(height, width)).to(a.dtype.real), nothing]


def rounding_level(a: Tensor) -> Tensor:
    """The share of the largest singular value under which PyTorch takes the others for zero."""
    return as_tensor(maximum(*a.shape[-2:]), dtypes.float64) * float(np.finfo(a.dtype.real.numpy).eps)


@complex_rule("aten.linalg_pinv.atol_rtol_tensor", "aten.linalg_pinv.atol_rtol_float")
def pseudoinverse(a: Tensor, absolute: Operand | None, relative: Operand | None, is_hermitian: bool) -> Tensor:
    if a.numel == 0:
        return a.transpose(-1, -2)
    floor = as_tensor(0 if absolute is None else absolute, dtypes.float64)
    share = rounding_level(a).where(floor <= 0, 0) if relative is None else as_tensor(relative, dtypes.float64)
    left, values, right = _svd(_hermitian(precise(a)) if is_hermitian else precise(a), False)
    threshold = ops.maximum(floor.unsqueeze(-1), share.unsqueeze(-1) * largest(values, -1))
    return ((adjoint(right) * (1 / values).where(values > threshold, 0).unsqueeze(-2)) @ adjoint(left)).to(a.dtype)
