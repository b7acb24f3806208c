"""Fourier transforms: Cooley and Tukey's recursion, in which each short transform is a matrix product.

The tables of roots depend on no input, so they are computed once, with the weights.
"""

import math
from collections.abc import Sequence

from confluir import dtypes
from confluir.dtypes import DType
from confluir.formula import Size, ceildiv, product
from confluir.ir import ops, shapes
from confluir.ir.tensor import Tensor, as_tensor, emit
from confluir.lowering.complex.value import Complex, conj, imag, real
from confluir.lowering.registry import complex_rule

_LONGEST_DIRECT = 64
_LARGEST_RADIX = 32
_LARGEST_DIRECT_PRIME = 256  # up to here one product is cheaper than the three longer transforms of a chirp
_CHIRP_MULTIPLE = _LARGEST_RADIX**2  # a dynamic length is padded to a multiple of this


def _roots(powers: Tensor, order: Size, sign: int, dtype: DType) -> Tensor:
    """`exp(sign * 2 pi i * powers / order)`. Reducing the integers first keeps the angles exact."""
    remainder = powers % order
    angle = remainder.to(dtypes.float64) * (sign * 2 * math.pi) / order
    cos, sin = angle.cos().where(remainder * 4 % (order * 2) != order, 0), angle.sin().where(remainder * 2 != order, 0)
    return Complex(cos.to(dtype.real), sin.to(dtype.real))


def _table(rows: Size, columns: Size, order: Size, sign: int, dtype: DType) -> Tensor:
    return _roots(ops.arange(rows).unsqueeze(1) * ops.arange(columns), order, sign, dtype)


def _radices(length: int) -> list[int] | None:
    """Factors that are about equal and small, or None if a prime one is too large."""
    if length <= _LONGEST_DIRECT:
        return [length]
    levels = math.ceil(math.log(length, _LARGEST_RADIX) - 1e-9)
    divisors = [n for n in range(2, min(length, _LARGEST_DIRECT_PRIME) + 1) if length % n == 0]
    if not divisors:
        return None
    first = min(divisors, key=lambda n: abs(math.log(n) - math.log(length) / levels))
    rest = [] if first == length else _radices(length // first)
    return None if rest is None else [first, *rest]


def _mixed_radix(x: Tensor, radices: Sequence[Size], sign: int) -> Tensor:
    (*batch, length), first = x.shape, radices[0]
    if len(radices) == 1:
        return x @ _table(length, length, length, sign, x.dtype)
    rest = product(radices[1:])
    columns = x.reshape([*batch, first, rest]).transpose(-1, -2) @ _table(first, first, first, sign, x.dtype)
    twisted = (columns * _table(rest, first, length, sign, x.dtype)).transpose(-1, -2)
    return _mixed_radix(twisted, radices[1:], sign).transpose(-1, -2).reshape([*batch, length])


def _by_chirp(x: Tensor, sign: int) -> Tensor:
    """Bluestein's way to any length: a convolution, which may be padded to a length that has small factors."""
    length = x.shape[-1]
    radices: list[Size] = [_LARGEST_RADIX, _LARGEST_RADIX, ceildiv(2 * length - 1, _CHIRP_MULTIPLE)]
    if isinstance(length, int):
        radices = list(_radices(1 << (2 * length - 2).bit_length()) or ())
    padded = product(radices)
    steps, lags = ops.arange(length), ops.minimum(ops.arange(padded), padded - ops.arange(padded))
    chirp = _roots(steps * steps, 2 * length, sign, x.dtype)
    response = _mixed_radix(_roots(lags * lags, 2 * length, -sign, x.dtype).where(lags < length, 0), radices, -1)
    spectrum = _mixed_radix(ops.pad(x * chirp, [0], [padded - length]), radices, -1)
    return _mixed_radix(spectrum * (response / padded), radices, 1).narrow(-1, 0, length) * chirp


def _sums(rows: Tensor, sign: int, kept: Size) -> Tensor:
    length = rows.shape[-1]
    radices = _radices(length) if isinstance(length, int) else None
    if radices == [length]:
        return rows @ _table(length, kept, length, sign, rows.dtype)
    whole = _by_chirp(rows, sign) if radices is None else _mixed_radix(rows, radices, sign)
    return whole.narrow(-1, 0, kept)


def transform(x: Tensor, dim: int, sign: int, kept: Size | None = None) -> Tensor:
    """The first `kept` sums of `x[j] * exp(sign * 2 pi i * j * k / n)` along `dim`."""
    rows = x.transpose(dim, -1)
    length = rows.shape[-1]
    shapes.require(length - 1, f"a transform over {length} elements to have at least one")
    kept = length if kept is None else kept
    # A mean adds to the first sum alone. Left in, its rounding errors would swamp the others.
    mean = (rows / length).sum(-1, keepdim=True)
    mean = mean.where(mean - mean == 0, 0)
    sums = _sums(rows - mean, sign, kept)
    return (sums + (mean * length).where(ops.arange(kept) == 0, 0)).transpose(dim, -1)


def _normalized(x: Tensor, lengths: Sequence[Size], mode: int) -> Tensor:
    """The modes divide by nothing, by the root of the length and by the length."""
    return x if mode == 0 else x * (as_tensor(product(lengths), dtypes.float64) ** (-mode / 2)).to(x.dtype.real)


def _along_each(x: Tensor, dims: Sequence[int], sign: int) -> Tensor:
    for dim in dims:
        x = transform(x, dim, sign)
    return x


@complex_rule("aten._fft_c2c")
def complex_to_complex(x: Tensor, dims: Sequence[int], mode: int, forward: bool) -> Tensor:
    return _normalized(_along_each(x, dims, -1 if forward else 1), [x.shape[dim] for dim in dims], mode)


@complex_rule("aten._fft_r2c")
def real_to_complex(x: Tensor, dims: Sequence[int], mode: int, onesided: bool) -> Tensor:
    half = transform(x, dims[-1], -1, x.shape[dims[-1]] // 2 + 1 if onesided else None)
    # These sums are real, even of numbers that are not finite.
    is_real = ops.positions(half, dims[-1]) * 2 % x.shape[dims[-1]] == 0
    half = Complex(real(half), ops.where(is_real, 0, imag(half)))
    return _normalized(_along_each(half, dims[:-1], -1), [x.shape[dim] for dim in dims], mode)


@complex_rule("aten._fft_c2r")
def complex_to_real(x: Tensor, dims: Sequence[int], mode: int, length: Size) -> Tensor:
    half, steps = _along_each(x, dims[:-1], 1).transpose(dims[-1], -1), ops.arange(length)
    mirrored = emit("index_select", half, -1, ops.minimum(steps, length - steps))
    result = real(transform(mirrored.where(steps * 2 <= length, conj(mirrored)), -1, 1)).transpose(dims[-1], -1)
    return _normalized(result, [result.shape[dim] for dim in dims], mode)
