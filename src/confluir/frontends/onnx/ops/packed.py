"""DequantizePacked, for GGUF's formats with blocks of 32 elements. Each function takes a row of bytes a block."""

from collections.abc import Callable
from functools import partial

import numpy as np

from confluir import dtypes
from confluir.errors import UnsupportedError
from confluir.formula import product
from confluir.frontends.onnx.builder import tensor
from confluir.frontends.onnx.registry import converts
from confluir.frontends.onnx.tensors import dtype_of
from confluir.ir import ops
from confluir.ir.tensor import Tensor, emit

_BLOCK = 32
_UNEVEN_STEPS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32)
_DOUBLED_FLOAT4 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.float32)
_HALVED_POWERS = np.ldexp(np.float32(1), np.arange(-128, 128))


def _half(blocks: Tensor, start: int) -> Tensor:
    low, high = (blocks.narrow(1, start + n, 1).to(dtypes.int16) for n in (0, 1))
    return emit("view.dtype", low | (high << 8), dtypes.float16).to(dtypes.float32)


def _nibbles(blocks: Tensor) -> Tensor:
    """The low halves of the last 16 bytes, then the high ones."""
    pairs = blocks.narrow(1, blocks.shape[1] - 16, 16).to(dtypes.int64)
    return ops.cat([pairs & 15, pairs >> 4], 1)


def _linear(bits: int, has_minimum: bool, blocks: Tensor) -> Tensor:
    steps = _nibbles(blocks)
    if bits == 5:
        flags = blocks.narrow(1, blocks.shape[1] - 20, 4).to(dtypes.int64).unsqueeze(2)
        steps = steps | (((flags >> ops.arange(8)) & 1) << 4).reshape(steps.shape)
    if has_minimum:
        return steps * _half(blocks, 0) + _half(blocks, 2)
    return (steps - (1 << (bits - 1))) * _half(blocks, 0)


def _bytes(blocks: Tensor) -> Tensor:
    return blocks.narrow(1, blocks.shape[1] - _BLOCK, _BLOCK).to(dtypes.int8) * _half(blocks, 0)


def _looked_up(table: np.ndarray, codes: Tensor) -> Tensor:
    return emit("index.Tensor", tensor(table), [codes.to(dtypes.int64)])


# With the bytes of a block.
_FORMATS: dict[str, tuple[int, Callable[[Tensor], Tensor]]] = {
    "gguf:q4_0": (18, partial(_linear, 4, False)),
    "gguf:q4_1": (20, partial(_linear, 4, True)),
    "gguf:q5_0": (22, partial(_linear, 5, False)),
    "gguf:q5_1": (24, partial(_linear, 5, True)),
    "gguf:q8_0": (34, _bytes),
    "gguf:q8_1": (36, _bytes),
    "gguf:iq4_nl": (18, lambda x: _looked_up(_UNEVEN_STEPS, _nibbles(x)) * _half(x, 0)),
    "gguf:mxfp4": (
        17,
        lambda x: _looked_up(_DOUBLED_FLOAT4, _nibbles(x)) * _looked_up(_HALVED_POWERS, x.narrow(1, 0, 1)),
    ),
}


@converts("DequantizePacked")
def dequantize_packed(x: Tensor, *, format: str, output_dtype: int, shape: list[int]) -> Tensor:
    if format not in _FORMATS:
        raise UnsupportedError(f"of its formats, only these are supported: {', '.join(_FORMATS)}")
    if not shape or shape[-1] % _BLOCK or min(shape) < 0:
        raise ValueError(f"a shape of {shape} does not divide into blocks of {_BLOCK}")
    size, decode = _FORMATS[format]
    return decode(x.reshape([product(shape) // _BLOCK, size])).reshape(shape).to(dtype_of(output_dtype))
