"""The gradients of layer norm, batch norm and weight norm."""

from collections.abc import Sequence

from confluir.formula import Size, product
from confluir.ir.ops import widen
from confluir.ir.tensor import Tensor
from confluir.lowering.registry import rule
from confluir.lowering.rules.reductions import mean


@rule("aten.native_layer_norm_backward")
def layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    shape: Sequence[Size],
    centre: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    rows, row = range(x.rank - len(shape)), range(x.rank - len(shape), x.rank)

    def normalized() -> Tensor:
        # Once for each kernel that needs it, which is cheaper than storing it.
        return (widen(x) - widen(centre)) * widen(scale)

    def over_rows(terms: Tensor, parameter: Tensor | None) -> Tensor | None:
        return None if parameter is None else (terms.sum(rows) if rows else terms).to(parameter.dtype)

    grad, unit = widen(grad), normalized()
    slope = grad if weight is None else grad * widen(weight)
    of_input = (slope - mean(slope, row, True) - unit * mean(slope * unit, row, True)) * widen(scale)
    gradients = of_input.to(x.dtype), over_rows(grad * normalized(), weight), over_rows(grad, bias)
    return [gradient if is_wanted else None for gradient, is_wanted in zip(gradients, wanted, strict=True)]


@rule("aten.native_batch_norm_backward")
def batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor,
    running_variance: Tensor,
    batch_mean: Tensor,
    batch_scale: Tensor,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    others, grad = [0, *range(2, x.rank)], widen(grad)
    count = product(x.shape[dim] for dim in others)
    centre = widen(batch_mean if training else running_mean)
    scale = widen(batch_scale) if training else (widen(running_variance) + eps).rsqrt()

    def spread(per_channel: Tensor) -> Tensor:
        return per_channel.reshape([x.shape[1]] + [1] * (x.rank - 2))

    of_bias, of_weight = grad.sum(others), (grad * (widen(x) - spread(centre))).sum(others) * scale
    if training:
        grad = grad - spread(of_bias / count) - (widen(x) - spread(centre)) * spread(of_weight * scale / count)
    of_input = grad * spread(scale if weight is None else scale * widen(weight))
    dtype = x.dtype if weight is None else weight.dtype
    gradients = of_input.to(x.dtype), of_weight.to(dtype), of_bias.to(dtype)
    return [gradient if is_wanted else None for gradient, is_wanted in zip(gradients, wanted, strict=True)]


@rule("aten._weight_norm_interface_backward")
def weight_norm_backward(grad: Tensor, direction: Tensor, length: Tensor, norms: Tensor, dim: int) -> list[Tensor]:
    others = [axis for axis in range(direction.rank) if axis != direction.axis(dim)]
    unit, terms = widen(direction) / norms, widen(grad) * widen(direction) / norms
    of_length = terms.sum(others, keepdim=True) if others else terms
    of_direction = (widen(grad) - unit * of_length) * (widen(length) / norms)
    return [of_direction.to(direction.dtype), of_length.reshape(length.shape).to(length.dtype)]
