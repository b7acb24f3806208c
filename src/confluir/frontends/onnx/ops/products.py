"""Matrix products and determinants."""

from confluir import dtypes
from confluir.frontends.onnx import known
from confluir.frontends.onnx.builder import current_builder
from confluir.frontends.onnx.registry import converts
from confluir.ir import ops, shapes
from confluir.ir.tensor import Tensor, emit
from confluir.lowering.composites.einsum import TensorKind, einsum

_SMALLEST_MOVED_FACTOR = 2**-8
_TENSORS = TensorKind(
    shape=lambda x: x.shape,
    reshape=Tensor.reshape,
    diagonal=lambda x, first, second: emit("diagonal", x, 0, first, second),
    same_size=shapes.same_size,
)


@converts("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    # torch.onnx.export splits attention's scale between query and key. On the product it needs no kernel of its own.
    (plain_a, factor_a), (plain_b, factor_b) = _factored(a), _factored(b)
    return (plain_a @ plain_b) * (factor_a * factor_b) if factor_a == factor_b != 1 else a @ b


def _factored(x: Tensor) -> tuple[Tensor, float]:
    """`x` as a tensor times a constant, if leaving that out is far from causing an overflow."""
    name, operands = current_builder().recipes.get(x, ("", []))
    if name == "mul.Tensor" and isinstance(operands[1], Tensor) and x.dtype.is_float and x.dtype.wide is x.dtype:
        plain, factor = operands
        value = known.peek(factor) if factor.numel == 1 and (plain.shape, plain.dtype) == (x.shape, x.dtype) else None
        if value is not None and _SMALLEST_MOVED_FACTOR <= value.item() <= 1:
            return plain, value.item()
    return x, 1


@converts("Gemm")
def gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, *, alpha: float, beta: float, trans_a: int, trans_b: int
) -> Tensor:
    if a.rank == 0 or b.rank != 2:
        raise ValueError(f"expected vectors and a matrix, got {a} and {b}")
    a, c = a.transpose(-1, -2) if trans_a and a.rank > 1 else a, c if beta else None
    if c is not None:
        c.expand([*a.shape[:-1], b.shape[0 if trans_b else 1]])  # the bias may not enlarge the result
    if trans_b and alpha == 1 and (c is None or (beta == 1 and c.shape == b.shape[:1])):
        return emit("linear", a, b, c)
    b = b.transpose(0, trans_b)
    if c is not None and a.dtype.is_float and a.rank == 2:
        return emit("addmm", c, a, b, beta, alpha)
    if c is None and alpha == 1 and a.rank == 2:
        return emit("mm", a, b)
    total = _scaled(ops.widen(a) @ ops.widen(b), alpha)
    return (total if c is None else total + _scaled(ops.widen(c), beta)).to(a.dtype)


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x * int(factor) if factor.is_integer() else (x if x.dtype.is_float else x.to("float64")) * factor


@converts("Einsum")
def einstein_sum(*operands: Tensor, equation: str) -> Tensor:
    return einsum(_TENSORS, equation, [ops.widen(x) for x in operands]).to(operands[0].dtype)


@converts("Det")
def determinant(x: Tensor) -> Tensor:
    """In f64, so that the product of the pivots does not overflow on its way."""
    shapes.same_size(x.shape[-2], x.shape[-1])
    return emit("_linalg_det", x.to(dtypes.float64))[0].to(x.dtype)
