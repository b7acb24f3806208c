"""Fourier transforms, one dimension at a time: by our kernels in native code, and as matrix products elsewhere."""

from collections.abc import Sequence

from confluir import dtypes
from confluir.formula import Size, product
from confluir.ir import ops, shapes
from confluir.ir.tensor import Tensor, as_tensor
from confluir.lowering.complex.value import Complex, imag, real
from confluir.lowering.own_kernels import has_own_kernels
from confluir.lowering.registry import complex_rule
from confluir.lowering.rules.fourier import by_kernel, products


def _transform(x: Tensor, dim: int, length: Size, sign: int, kept: Size, is_real: bool = False) -> Tensor:
    """The first `kept` sums of `x[j] * exp(sign * 2 pi i * j * k / length)` along `dim`.

    With `is_real`, only their real parts, and `x` ends at `length // 2`.
    """
    shapes.require(length - 1, f"a transform over {length} elements to have at least one")
    return (by_kernel if has_own_kernels() else products).transform(x, x.axis(dim), length, sign, kept, is_real)


def _normalized(x: Tensor, lengths: Sequence[Size], mode: int) -> Tensor:
    """The modes divide by nothing, by the root of the length and by the length. A kernel does that as it reads."""
    return x if mode == 0 else x * (as_tensor(product(lengths), dtypes.float64) ** (-mode / 2)).to(x.dtype.real)


def _along_each(x: Tensor, dims: Sequence[int], sign: int) -> Tensor:
    for dim in dims:
        x = _transform(x, dim, x.shape[dim], sign, x.shape[dim])
    return x


@complex_rule("aten._fft_c2c")
def complex_to_complex(x: Tensor, dims: Sequence[int], mode: int, forward: bool) -> Tensor:
    return _along_each(_normalized(x, [x.shape[dim] for dim in dims], mode), dims, -1 if forward else 1)


@complex_rule("aten._fft_r2c")
def real_to_complex(x: Tensor, dims: Sequence[int], mode: int, onesided: bool) -> Tensor:
    x, length = _normalized(x, [x.shape[dim] for dim in dims], mode), x.shape[dims[-1]]
    return _along_each(_transform(x, dims[-1], length, -1, length // 2 + 1 if onesided else length), dims[:-1], -1)


@complex_rule("aten._fft_c2r")
def complex_to_real(x: Tensor, dims: Sequence[int], mode: int, length: Size) -> Tensor:
    *others, last = dims
    half = _along_each(x.narrow(last, 0, length // 2 + 1), others, 1)
    half = _normalized(half, [*(x.shape[dim] for dim in others), length], mode)
    # Each term but those at the ends also stands for its conjugate, which adds as much to the real part.
    steps = ops.positions(half, last)
    is_end = (steps == 0) | (steps * 2 == length)
    doubled = Complex(real(half).where(is_end, real(half) * 2), ops.where(is_end, 0, imag(half) * 2))
    return _transform(doubled, last, length, 1, length, is_real=True)
