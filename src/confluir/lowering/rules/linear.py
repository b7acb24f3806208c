"""Linear layers, matrix products and convolutions."""

from collections.abc import Sequence
from typing import Any

from confluir import dtypes
from confluir.errors import UnsupportedError
from confluir.ir import ops
from confluir.ir.ops import widen
from confluir.ir.tensor import Operand, Tensor, emit
from confluir.lowering.registry import rule


def _scaled(x: Tensor, factor: Operand) -> Tensor:
    if isinstance(factor, int | float) and x.dtype.category < dtypes.float32.category:
        factor = int(factor)
    return x if isinstance(factor, int | float) and factor == 1 else x * factor


@rule("aten.linear")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = widen(x) @ widen(weight).transpose(0, -1)
    return (product if bias is None else product + widen(bias)).to(x.dtype)


@rule("aten.mm", "aten.bmm", "aten.mv", "aten.dot", "aten.vdot")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@rule("aten._int_mm")
def widening_matmul(a: Tensor, b: Tensor) -> Tensor:
    return a.to(dtypes.int32) @ b.to(dtypes.int32)


@rule("aten.addmm", "aten.baddbmm", "aten.addmv")
def addmm(bias: Tensor, a: Tensor, b: Tensor, beta: Operand, alpha: Operand) -> Tensor:
    product = _scaled(widen(a) @ widen(b), alpha)
    ignores_bias = isinstance(beta, int | float | complex) and beta == 0  # and so any NaN in it
    return (product if ignores_bias else product + _scaled(widen(bias), beta)).to(a.dtype)


@rule("aten.addbmm")
def addbmm(bias: Tensor, a: Tensor, b: Tensor, beta: Operand, alpha: Operand) -> Tensor:
    (batch, rows, depth), columns = a.shape, b.shape[-1]
    a, b = a.transpose(0, 1).reshape([rows, batch * depth]), b.reshape([batch * depth, columns])
    return addmm(bias, a, b, beta, alpha)


@rule("aten.bilinear")
def bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs, left, right = weight.shape
    half_applied = widen(a) @ widen(weight).transpose(0, 1).reshape([left, outputs * right])
    product = (half_applied.reshape([*a.shape[:-1], outputs, right]) * widen(b).unsqueeze(-2)).sum(-1)
    return (product if bias is None else product + widen(bias)).to(a.dtype)


@rule("aten.conv1d", "aten.conv2d", "aten.conv3d")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    if x.rank < weight.rank:
        batched = convolution(x.unsqueeze(0), weight, bias, stride, padding, dilation, groups)
        return batched.reshape(batched.shape[1:])
    spatial = x.rank - 2
    lists = [list(values) * (spatial // len(values)) for values in (stride, padding, dilation)]
    return emit("convolution", x, weight, bias, *lists, False, [0] * spatial, groups)


@rule("aten.conv_tbc")
def time_major_convolution(x: Tensor, weight: Tensor, bias: Tensor, padding: int) -> Tensor:
    return convolution(x.permute([1, 2, 0]), weight.permute([2, 1, 0]), bias, [1], [padding], [1], 1).permute([2, 0, 1])


@rule("aten._trilinear")
def trilinear(*operands: Any) -> Tensor:
    """Three tensors, the dimensions to insert into each, and those of their product to sum over."""
    factors, rank = [], operands[0].rank + len(operands[3])
    if set.intersection(*({dim % rank for dim in inserted} for inserted in operands[3:6])):
        raise UnsupportedError("a dimension that is inserted into all three has no size")
    for x, inserted in zip(operands[:3], operands[3:6], strict=True):
        for dim in sorted(dim % rank for dim in inserted):
            x = x.unsqueeze(dim)
        factors.append(widen(x))
    product = factors[0] * factors[1] * factors[2]
    return (product.sum(operands[6]) if operands[6] else product).to(operands[0].dtype)


@rule("aten._convolution", "aten._convolution.deprecated")
def traced_convolution(*arguments: Any) -> Tensor:
    """As `torch.jit.trace` records one; the other arguments only choose among cuDNN's algorithms."""
    return emit("convolution", *arguments[:9])


@rule("aten.tril")
def tril(x: Tensor, diagonal: Any) -> Tensor:
    return x.where(ops.positions(x, -1) <= ops.positions(x, -2) + diagonal, False)


@rule("aten.triu")
def triu(x: Tensor, diagonal: Any) -> Tensor:
    return x.where(ops.positions(x, -1) >= ops.positions(x, -2) + diagonal, False)
