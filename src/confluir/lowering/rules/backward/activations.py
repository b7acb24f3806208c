"""The gradients of activations that torch does not decompose."""

from confluir.ir import ops
from confluir.ir.tensor import Operand, Tensor
from confluir.lowering.registry import rule


@rule("aten.rrelu_with_noise_backward")
def randomized_relu_backward(
    grad: Tensor, x: Tensor, noise: Tensor, low: float, high: float, train: bool, _: bool
) -> Tensor:
    """Upstream's lowering gives wrong slopes outside training."""
    return grad * noise if train else ops.where(x > 0, grad, grad * ((low + high) / 2))


@rule("aten.hardshrink_backward", "aten.softshrink_backward")
def shrink_backward(grad: Tensor, x: Tensor, limit: Operand) -> Tensor:
    return ops.where(abs(x) <= limit, 0, grad)
