"""Fourier transforms in native code. The kernel takes lengths with small factors, and any other becomes three such."""

import math

from confluir import dtypes
from confluir.dtypes import DType
from confluir.formula import Size, ceildiv
from confluir.ir import control, ops
from confluir.ir.tensor import Tensor, as_tensor, emit
from confluir.lowering.complex.value import Complex, conj, flattened, from_pairs, to_pairs
from confluir.lowering.linalg.kernel_calls import PRIMES
from confluir.lowering.rules.fourier.roots import chirp_of, response_to, roots_of_unity
from confluir.lowering.rules.fourier.rows import along_rows

_SQUARINGS = 5  # no prime divides a length of 32 bits more than 2**5 times
_LONGEST_SQUARED = 1 << 31
_FINE_ROOTS = 128


def transform(x: Tensor, dim: int, length: Size, sign: int, kept: Size, is_real: bool) -> Tensor:
    def by_chirp() -> list[Tensor]:
        sums = along_rows(lambda rows: _by_chirp(rows, sign, kept), x, dim, length, is_real)
        return [to_pairs(sums) if isinstance(sums, Complex) else sums.unsqueeze(-1)]

    def directly() -> list[Tensor]:
        table = _table(length, sign, x.dtype.real)
        return [emit("confluir.fourier", flattened([x]), table, dim, length, sign, kept, is_real)]

    (sums,) = control.cond(_has_small_factors(length), directly, by_chirp)
    return sums.reshape(sums.shape[:-1]) if is_real else from_pairs(sums)


def _has_small_factors(length: Size) -> Tensor | bool:
    """Such a length divides a high power of the product of the small primes."""
    if isinstance(length, int):
        return pow(math.prod(PRIMES), length.bit_length(), length) == 0
    rest = as_tensor(math.prod(PRIMES), dtypes.int64) % length
    for _ in range(_SQUARINGS):
        rest = rest * rest % length
    return (rest == 0) & (as_tensor(length, dtypes.int64) < _LONGEST_SQUARED)


def _table(length: Size, sign: int, dtype: DType) -> list[Tensor]:
    """All the roots in order. Where each call needs its own, they are products of a few."""
    if isinstance(length, int):
        return list(roots_of_unity(ops.arange(length), length, sign, dtype))
    steps = ops.arange(ceildiv(length, _FINE_ROOTS)).unsqueeze(1) * _FINE_ROOTS, ops.arange(_FINE_ROOTS)
    coarse, fine = (Complex(*roots_of_unity(powers, length, sign, dtypes.float64)) for powers in steps)
    return [part.to(dtype) for part in flattened([coarse * fine])]


def _round_length(least: Size) -> Size:
    """The next multiple of a power of two that is 4 to 8 times smaller."""
    if isinstance(least, int):
        unit = 1 << max(least.bit_length() - 3, 0)
        return ceildiv(least, unit) * unit
    exponent = ops.maximum(emit("log2", as_tensor(least, dtypes.float64)).to(dtypes.int64) - 2, 0)
    units = (as_tensor(least - 1, dtypes.int64) >> exponent) + 1
    return control.measure(units << exponent, 1, least + least // 2)


def _by_chirp(rows: Tensor, sign: int, kept: Size) -> Tensor:
    """Bluestein's way to any length: a convolution, which may be padded."""
    length = rows.shape[-1]
    padded, chirp = _round_length(2 * length - 1), chirp_of(length, sign, rows.dtype.real)
    table = _table(padded, -1, rows.dtype.real)

    def forward(x: Tensor, count: Size) -> Tensor:
        return from_pairs(emit("confluir.fourier", flattened([x]), table, x.rank - 1, padded, -1, count, False))

    gains = forward(Complex(*response_to(chirp, padded)) / padded, padded)
    spectrum = forward(ops.pad(rows * Complex(*chirp), [0], [padded - length]), padded) * gains
    return conj(forward(conj(spectrum), kept)) * Complex(*(part.narrow(0, 0, kept) for part in chirp))
