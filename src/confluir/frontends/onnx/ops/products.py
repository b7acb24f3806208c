"""Matrix products."""

from confluir.frontends.onnx.registry import converts
from confluir.ir import ops
from confluir.ir.tensor import Tensor, emit

converts("MatMul")(lambda a, b: a @ b)


@converts("Gemm")
def gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, *, alpha: float, beta: float, trans_a: int, trans_b: int
) -> Tensor:
    if a.rank != 2 or b.rank != 2:
        raise ValueError(f"expected two matrices, got {a} and {b}")
    a, c = a.transpose(0, trans_a), c if beta else None
    if trans_b and alpha == 1 and (c is None or (beta == 1 and c.shape == b.shape[:1])):
        return emit("linear", a, b, c)
    b = b.transpose(0, trans_b)
    if c is not None and a.dtype.is_float:
        return emit("addmm", c, a, b, beta, alpha)
    if c is None and alpha == 1:
        return emit("mm", a, b)
    total = _scaled(ops.widen(a) @ ops.widen(b), alpha)
    return (total if c is None else total + _scaled(c, beta)).to(a.dtype)


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x * int(factor) if factor.is_integer() else (x if x.dtype.is_float else x.to("float64")) * factor
