"""Matrix products and convolutions of 8-bit integers.

They run on the kernels for floats, and are exact all the same: a sum is cut into pieces that f32 holds in full.
"""

import operator
from collections.abc import Callable
from functools import partial, reduce
from itertools import pairwise
from typing import Any, NamedTuple

from confluir import dtypes
from confluir.formula import Size, ceildiv, product
from confluir.frontends.onnx import known
from confluir.frontends.onnx.ops.convolution import convolution
from confluir.frontends.onnx.ops.operands import first_inputs
from confluir.frontends.onnx.ops.quantization import Quantized, rounded
from confluir.frontends.onnx.ops.windows import Ints
from confluir.frontends.onnx.registry import converts
from confluir.frontends.onnx.small_types import Encoded, decoded, type_code
from confluir.ir import shapes
from confluir.ir.tensor import Tensor

_EXACT_IN_F32 = 1 << 24
_MOST_PIECES = 16


class _Factor(NamedTuple):
    x: Tensor
    zero: Tensor | None
    dim: int  # the one that is summed over

    @property
    def largest(self) -> int:
        """A bound on the distance of an element from its zero point."""
        if not (self.x.dtype.is_integer and self.x.dtype.bits == 8):
            raise TypeError(f"expected 8-bit integers, got {self.x}")
        zeros = [0] if self.zero is None else None if (seen := known.peek(self.zero)) is None else seen.ravel().tolist()
        return int(max(self.x.dtype.highest - min(zeros), max(zeros) - self.x.dtype.lowest)) if zeros else 255

    def centred(self, dtype: dtypes.DType) -> Tensor:
        return self.x.to(dtype) if self.zero is None else (self.x.to(dtype) - self.zero.to(dtype)).reshape(self.x.shape)


def _exactly(multiply: Callable[[Tensor, Tensor], Tensor], a: _Factor, b: _Factor, taps: Size = 1) -> Tensor:
    """Each position along the factors' dimension adds `taps` terms to a sum."""
    depth, room = b.x.shape[b.dim], _EXACT_IN_F32 // (a.largest * b.largest)
    count = 0
    if isinstance(depth, int) and isinstance(taps, int) and taps <= room:
        count = max(int(ceildiv(depth, room // taps)), 1)
    # The channels of a grouped convolution cannot be cut.
    if not 0 < count <= (_MOST_PIECES if a.x.shape[a.dim] == depth else 1):
        return multiply(a.centred(dtypes.float64), b.centred(dtypes.float64)).to(dtypes.int64).to(dtypes.int32)
    left, right = a.centred(dtypes.float32), b.centred(dtypes.float32)
    spans = [(start, end - start) for start, end in pairwise(depth * n // count for n in range(count + 1))]
    pieces = (
        [(left.narrow(a.dim, *span), right.narrow(b.dim, *span)) for span in spans] if count > 1 else [(left, right)]
    )
    return reduce(operator.add, [multiply(*pair).to(dtypes.int32) for pair in pieces])


def _along(parameter: Any, trailing: int) -> Any:
    """A vector gets `trailing` more dimensions."""
    if parameter is None or parameter.numel == 1:
        return parameter if parameter is None else parameter.reshape([])
    return parameter.reshape([*parameter.shape, *[1] * trailing]) if parameter.rank == 1 else parameter


@converts("MatMulInteger")
def integer_matmul(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    left, right = _Factor(a, _along(a_zero, 1), -1), _Factor(b, _along(b_zero, 0), max(b.rank - 2, 0))
    shapes.same_size(a.shape[left.dim], b.shape[right.dim])
    return _exactly(operator.matmul, left, right)


def _integer_convolution(
    x: Tensor, weight: Tensor, x_zero: Tensor | None = None, weight_zero: Tensor | None = None, **attributes: Any
) -> Tensor:
    image = _Factor(x, None if x_zero is None else x_zero.reshape([]), 1)
    filters = _Factor(weight, _along(weight_zero, weight.rank - 1), 1)
    return _exactly(partial(convolution, **attributes), image, filters, product(weight.shape[2:]))


def _requantized(total: Tensor, scales: list[Tensor], zero: Quantized) -> Quantized:
    first, second, result = (scale.to(dtypes.float32) for scale in scales)
    return rounded(total.to(dtypes.float32) * (first * second / result), decoded(zero).reshape([]), type_code(zero))


@converts("QLinearMatMul", small=True)
def quantized_matmul(*inputs: Any) -> Quantized:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    if isinstance(a, Encoded) or isinstance(b, Encoded):
        left = _Factor(decoded(a), _along(decoded(a_zero), 1), -1).centred(dtypes.float32)
        total = left @ _Factor(decoded(b), _along(decoded(b_zero), 0), -2).centred(dtypes.float32)
    else:
        total = integer_matmul(a, b, a_zero, b_zero)
    return _requantized(total, [_along(a_scale, 1), _along(b_scale, 0), _along(scale, 0)], zero)


def _quantized_convolution(*inputs: Any, **attributes: Any) -> Quantized:
    x, x_scale, x_zero, weight, weight_scale, weight_zero, scale, zero, bias = first_inputs(inputs, 9)
    total = _integer_convolution(x, weight, x_zero, weight_zero, **attributes)
    total = total if bias is None else total + _along(bias, x.rank - 2)
    return _requantized(total, [x_scale.reshape([]), _along(weight_scale, x.rank - 2), scale.reshape([])], zero)


def _with_windows(
    convert: Callable[..., Any],
    /,
    *inputs: Any,
    auto_pad: str,
    group: int,
    dilations: Ints = None,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Any:
    windows = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    return convert(*inputs, auto_pad=auto_pad, group=group, **windows)


converts("ConvInteger")(partial(_with_windows, _integer_convolution))
converts("QLinearConv")(partial(_with_windows, _quantized_convolution))
