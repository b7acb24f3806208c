"""The gradients of activations that torch does not always decompose."""

from confluir.ir import ops
from confluir.ir.tensor import Operand, Tensor
from confluir.lowering.registry import rule


@rule("aten.rrelu_with_noise_backward")
def randomized_relu_backward(
    grad: Tensor, x: Tensor, noise: Tensor, low: float, high: float, train: bool, _: bool
) -> Tensor:
    """Upstream's lowering gives wrong slopes outside training."""
    return grad * noise if train else ops.where(x > 0, grad, grad * ((low + high) / 2))


@rule("aten.silu_backward")
def silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    wide = ops.widen(x)
    gate = wide.sigmoid()
    return (ops.widen(grad) * gate * (wide * (1 - gate) + 1)).to(x.dtype)


@rule("aten.mish_backward")
def mish_backward(grad: Tensor, x: Tensor) -> Tensor:
    wide = ops.widen(x)
    gate = wide.exp().log1p().tanh()
    return (ops.widen(grad) * (gate + wide * wide.sigmoid() * (1 - gate * gate))).to(x.dtype)


@rule("aten.hardshrink_backward", "aten.softshrink_backward")
def shrink_backward(grad: Tensor, x: Tensor, limit: Operand) -> Tensor:
    return ops.where(abs(x) <= limit, 0, grad)
