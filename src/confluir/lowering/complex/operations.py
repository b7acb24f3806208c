"""The primitive ops on complex tensors, and the few others whose ordinary rule holds for real numbers alone."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from confluir import dtypes
from confluir.errors import UnsupportedError
from confluir.ir import ops
from confluir.ir.inference import INFERENCE
from confluir.ir.tensor import Tensor, as_tensor, emit, result_type
from confluir.lowering.complex import functions
from confluir.lowering.complex.value import Complex, as_complex, conj, from_pairs, imag, real, to_pairs

OPERATIONS: dict[str, Callable[..., Any]] = {}
_UNROLLED_EXPONENTS = (1, 2, 3, -1, -2)


def _operation(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        OPERATIONS.update({f"aten.{name}": function for name in names})
        return function

    return register


def _partwise(name: str, values: Sequence[int], *operands: Any) -> Complex:
    """An op that is linear in the operands at these positions."""
    dtype = INFERENCE[f"aten.{name}"](*operands).dtype

    def take(part: Callable[[Any], Any], x: Any) -> Any:
        if isinstance(x, list):
            return [take(part, item) for item in x]
        return part(as_complex(x, dtype)) if isinstance(x, Tensor) else part(x)

    first, second = (
        emit(name, *(take(part, x) if position in values else x for position, x in enumerate(operands)))
        for part in (real, imag)
    )
    return Complex(first, second)


for _names, _values in [
    (("neg", "view", "permute", "broadcast_to", "slice.Tensor", "flip", "embedding"), [0]),
    (("index_select", "gather", "index.Tensor_hacked_twin"), [0]),
    (("slice_scatter",), [0, 1]),
    (("constant_pad_nd", "index_put.hacked_twin"), [0, 2]),
    (("scatter.src",), [0, 3]),
    (("where.self",), [1, 2]),
]:
    for _name in _names:
        _operation(_name)(partial(_partwise, _name, _values))


@_operation("cat")
def _joined(tensors: Sequence[Tensor], dim: int) -> Tensor:
    pieces = [as_complex(x, result_type(*tensors)) for x in tensors]
    return Complex(emit("cat", [z.real for z in pieces], dim), emit("cat", [z.imag for z in pieces], dim))


@_operation("scatter_reduce.two")
def _scatter_sum(*operands: Any) -> Tensor:
    if operands[4] != "sum":
        raise UnsupportedError("complex numbers can only be summed")
    return _partwise("scatter_reduce.two", [0, 3], *operands)


def _accumulated(name: str, x: Tensor, *options: Any) -> Tensor:
    converted = x.to(INFERENCE[f"aten.{name}"](x, *options).dtype)

    def accumulate(part: Tensor) -> Tensor:
        return emit(name, part, *options[:-1], part.dtype)

    return converted.map(accumulate) if isinstance(converted, Complex) else accumulate(converted)


for _name in ("sum.dim_IntList", "cumsum"):
    _operation(_name)(partial(_accumulated, _name))


@_operation("cumprod")
def _running_product(x: Tensor, dim: int, dtype: Any) -> Tensor:
    x = x.to(x.dtype if dtype is None else dtype)
    length = x.shape[dim] if x.rank else 1
    if not isinstance(length, int):
        raise UnsupportedError("complex numbers are only multiplied up along a fixed size")
    for level in range(max(length - 1, 0).bit_length()):
        gap = 1 << level
        x = ops.cat([x.narrow(dim, 0, gap), x.narrow(dim, gap, length - gap) * x.narrow(dim, 0, length - gap)], dim)
    return x


@_operation("prod.dim_int")
def _product(x: Tensor, dim: int, keepdim: bool, dtype: Any) -> Tensor:
    out = INFERENCE["aten.prod.dim_int"](x, dim, keepdim, dtype)
    if x.numel == 0:
        return ops.full(out.shape, 1, out.dtype)
    running = _running_product(x, dim, dtype)
    return running.narrow(dim, x.shape[dim] - 1, 1).reshape(out.shape) if x.rank else running


@_operation("to.dtype")
def _converted(x: Tensor, code: Any, *_: Any) -> Tensor:
    dtype = dtypes.lookup(code)
    return as_complex(x, dtype) if dtype.is_complex else x != 0 if dtype is dtypes.bool_ else real(x).to(dtype)


@_operation("view.dtype")
def _reinterpreted(x: Tensor, code: Any) -> Tensor:
    dtype = dtypes.lookup(code)
    if dtype is x.dtype:
        return x
    if dtype.real is not x.dtype.real or x.rank == 0:
        raise UnsupportedError("a complex tensor can only be viewed as the type of its parts")
    if isinstance(x, Complex):
        return to_pairs(x).reshape([*x.shape[:-1], x.shape[-1] * 2])
    return from_pairs(x.reshape([*x.shape[:-1], x.shape[-1] // 2, 2]))


@_operation("full")
def _full(shape: Sequence[Any], value: Any, *options: Any) -> Tensor:
    dtype = INFERENCE["aten.full"](shape, value, *options).dtype
    return (as_complex(value, dtype) if dtype.is_complex else as_tensor(real(value), dtype)).expand(shape)


def _promoted(*operands: Any) -> list[Tensor]:
    """In the result's precision. What is real stays real, which halves the work on it."""
    dtype = result_type(*operands)
    return [as_tensor(x, dtype if isinstance(x, Complex | complex) else dtype.real) for x in operands]


def _bilinear(product: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    if not isinstance(a, Complex):
        return b.map(lambda part: product(a, part)) if isinstance(b, Complex) else product(a, b)
    if not isinstance(b, Complex):
        return a.map(lambda part: product(part, b))
    return Complex(product(a.real, b.real) - product(a.imag, b.imag), product(a.real, b.imag) + product(a.imag, b.real))


_operation("mul.Tensor", "mul.Scalar")(lambda a, b: _bilinear(Tensor.__mul__, *_promoted(a, b)))
_operation("matmul")(partial(_bilinear, Tensor.__matmul__))


@_operation("convolution")
def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    total = _bilinear(lambda a, b: emit("convolution", a, b, None, *settings), x, weight)
    return total if bias is None else total + bias.reshape([bias.numel] + [1] * (x.rank - 2))


def _sum(name: str, a: Any, b: Any, alpha: Any) -> Tensor:
    dtype = result_type(a, b)
    first, second = as_complex(a, dtype), as_complex(b, dtype)
    if not isinstance(alpha, int | float) or alpha != 1:
        second = as_complex(second * alpha, dtype)
    return Complex(emit(f"{name}.Tensor", first.real, second.real), emit(f"{name}.Tensor", first.imag, second.imag))


for _name in ("add", "sub"):
    _operation(f"{_name}.Tensor", f"{_name}.Scalar")(partial(_sum, _name))


@_operation("div.Tensor", "div.Scalar")
def _divide(a: Any, b: Any) -> Tensor:
    dtype, (_, divisor) = result_type(a, b), _promoted(a, b)
    if isinstance(divisor, Complex):
        return functions.quotient(as_complex(a, dtype), divisor)
    return as_complex(a, dtype).map(lambda part: part / divisor)


@_operation("eq.Tensor", "eq.Scalar")
def _equal(a: Any, b: Any) -> Tensor:
    first, second = (as_complex(x, result_type(a, b)) for x in (a, b))
    return (first.real == second.real) & (first.imag == second.imag)


def _in_f64(function: Callable[[Complex], Tensor], z: Complex) -> Tensor:
    return function(as_complex(z, dtypes.complex128)).to(z.dtype)


@_operation("pow.Tensor_Tensor", "pow.Tensor_Scalar")
def _power(base: Tensor, exponent: Any) -> Tensor:
    dtype = result_type(base, exponent)
    z = as_complex(base.to(dtype), dtypes.complex128)
    if isinstance(exponent, int | float) and exponent in _UNROLLED_EXPONENTS:
        product: Tensor = z
        for _ in range(abs(int(exponent)) - 1):
            product = product * z
        return (product if exponent > 0 else 1 / product).to(dtype)
    w = as_complex(exponent, dtypes.complex128)
    general = functions.exp(as_complex(functions.log(z) * w, dtypes.complex128))
    return general.where((z != 0) | (w.real <= 0), 0).where(w != 0, 1).to(dtype)


def _spread_and_mean(name: str, combine: Callable[[Tensor, Tensor], Tensor], z: Complex, *options: Any) -> list[Tensor]:
    first, second = (emit(f"{name}_mean.correction", part, *options) for part in (z.real, z.imag))
    return [combine(first[0], second[0]), Complex(first[1], second[1])]


_variance_and_mean = _operation("var_mean.correction")(partial(_spread_and_mean, "var", Tensor.__add__))
_deviation_and_mean = _operation("std_mean.correction")(partial(_spread_and_mean, "std", partial(emit, "hypot")))


@_operation("linalg_vector_norm")
def _norm(z: Tensor, order: float, dims: Any, keepdim: bool, code: Any) -> Tensor:
    return emit("linalg_vector_norm", abs(z if code is None else z.to(code)), order, dims, keepdim, None)


for _name, _function in functions.UNARY.items():
    _operation(_name)(partial(_in_f64, _function))
_operation("abs")(functions.magnitude)
_operation("angle")(functions.angle)
_operation("ne.Tensor", "ne.Scalar")(lambda a, b: ~_equal(a, b))
_operation("isinf")(lambda z: ops.isinf(z.real) | ops.isinf(z.imag))
_operation("exp2")(lambda z: emit("pow.Scalar", 2.0, z))
_operation("vdot")(lambda a, b: conj(a) @ b)
_operation("dist")(lambda a, b, order: _norm(a - b, order, None, False, None))
_operation("var.correction")(lambda *operands: _variance_and_mean(*operands)[0])
_operation("std.correction")(lambda *operands: _deviation_and_mean(*operands)[0])
