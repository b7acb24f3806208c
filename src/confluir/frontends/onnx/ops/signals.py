"""Fourier transforms, in f64. The last dimension holds a real part, and perhaps an imaginary one."""

from collections.abc import Sequence
from typing import Any

from confluir import dtypes
from confluir.formula import Size
from confluir.frontends.onnx import known
from confluir.frontends.onnx.builder import current_builder
from confluir.frontends.onnx.known import IntsOperand
from confluir.frontends.onnx.registry import converts
from confluir.frontends.onnx.tensors import dtype_of
from confluir.ir import control, ops, shapes
from confluir.ir.tensor import Tensor, emit

_REAL = dtypes.float64


def _op(name: str, shape: Sequence[Size], dtype: dtypes.DType, *operands: Any) -> Tensor:
    """Complex ops stay whole, since only lowering can take them apart."""
    return current_builder().typed(f"aten.{name}", list(operands), shape, dtype)


def _first(x: Tensor, length: Size) -> Tensor:
    """Cut off or padded with zeros."""
    return ops.pad(x, [0, 0], [length - x.shape[-2], 0])


def _transform(x: Tensor, length: Size, inverse: bool, onesided: bool) -> Tensor:
    """Along the last dimension but one."""
    *batch, _, parts = x.shape
    shapes.require(length - 1, f"a transform's length of {length} to be at least 1")
    if known.fixed(parts) not in (1, 2):
        raise ValueError(f"expected a last dimension of 1 or 2, got {x}")
    dims, bins = [len(batch)], length // 2 + 1 if onesided else length
    x = _first(x.to(_REAL), bins if inverse else length)
    if parts == 1 and not inverse:
        spectrum = _op("_fft_r2c", [*batch, bins], _REAL.complex, x.reshape(x.shape[:-1]), dims, 0, onesided)
        return _op("view_as_real", [*batch, bins, 2], _REAL, spectrum)
    signal = _op("view_as_complex", x.shape[:-1], _REAL.complex, ops.pad(x, [0], [2 - parts]))
    if inverse and onesided:
        return _op("_fft_c2r", [*batch, length], _REAL, signal, dims, 2, length).unsqueeze(-1)
    result = _op("_fft_c2c", signal.shape, signal.dtype, signal, dims, 2 * inverse, not inverse)
    return _first(_op("view_as_real", [*signal.shape, 2], _REAL, result), bins)


@converts("DFT")
def fourier_transform(
    x: Tensor, dft_length: Tensor | None = None, axis: IntsOperand | None = None, *, inverse: int, onesided: int
) -> Tensor:
    dim = x.axis(*known.ints(-2 if axis is None else axis))
    if dim == x.rank - 1:
        raise ValueError("its last dimension is not one to transform")
    usual = 2 * (x.shape[dim] - 1) if inverse and onesided else x.shape[dim]
    length = usual if dft_length is None else known.sizes(dft_length)[0]
    return _transform(x.transpose(dim, -2), length, bool(inverse), bool(onesided)).transpose(dim, -2).to(x.dtype)


@converts("STFT")
def short_time_transform(
    signal: Tensor, step: Tensor, window: Tensor | None = None, frame_length: Tensor | None = None, *, onesided: int
) -> Tensor:
    signal = signal if signal.rank == 3 else signal.unsqueeze(2)  # PyTorch's exporter leaves the last dimension out
    length = signal.shape[1] if window is None else window.numel
    length, (stride,) = length if frame_length is None else known.ints(frame_length)[0], known.ints(step)
    if stride < 1:
        raise ValueError(f"its step is {stride}")
    shapes.require(signal.shape[1] - length, f"a signal of {signal.shape[1]} to hold a frame of {length}")
    frames = emit("unfold", signal.to(_REAL), 1, length, stride).transpose(2, 3)
    frames = frames if window is None else frames * window.reshape([length, 1])
    return _transform(frames, length, False, bool(onesided)).to(signal.dtype)


@converts("MelWeightMatrix")
def mel_weights(bands: Tensor, dft_length: Tensor, rate: Tensor, *edges: Tensor, output_datatype: int) -> Tensor:
    (count,), (length,) = known.sizes(bands), known.sizes(dft_length)
    # Even steps on the mel scale are even steps of this logarithm.
    low, high = ((edge.reshape([]).to(_REAL) / 700).log1p() for edge in edges)
    hertz = (ops.arange(count + 2).to(_REAL) * ((high - low) / (count + 2)) + low).expm1() * 700
    marks = (hertz * (length + 1) / rate.reshape([]).to(_REAL)).floor()
    control.check(((marks < 0) | (marks > length // 2 + 1)).sum() == 0, "a band lies outside the spectrum")
    left, centre, right = (marks.narrow(0, start, count) for start in range(3))
    bins = ops.arange(length // 2 + 1).to(_REAL).unsqueeze(1)
    slopes = ops.where(bins < centre, (bins - left) / (centre - left), (right - bins) / (right - centre))
    return ops.where(bins == centre, 1, slopes.where((bins > left) & (bins < right), 0)).to(dtype_of(output_datatype))
