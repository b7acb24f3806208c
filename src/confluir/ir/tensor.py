"""The values of the typed op builder: SSA values that know their shape and dtype."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol, TypeAlias

from torch_mlir import ir

from confluir import dtypes
from confluir.dtypes import DType
from confluir.formula import Formula, Size, product

_DEFAULTS = {"float": dtypes.float32, "complex": dtypes.complex64}


class Emitter(Protocol):
    """What the operations on a `Tensor` need of the builder."""

    def op(self, name: str, *args: Any, **kwargs: Any) -> Any: ...
    def require(self, condition: Size, message: str) -> None: ...
    def as_builtin(self, tensor: Tensor) -> ir.Value: ...
    def adopt(self, value: ir.Value) -> Tensor: ...


active_emitter: ContextVar[Emitter] = ContextVar("active_emitter")


class TensorType(NamedTuple):
    shape: tuple[Size, ...]
    dtype: DType


def qualified(name: str) -> str:
    """An op's name leaves out `aten.`, but not the `confluir.` of our own ops."""
    return name if name.startswith("confluir.") else f"aten.{name}"


def emit(name: str, *args: Any, **kwargs: Any) -> Any:
    """Add the op `aten.<name>` to the function being built."""
    return active_emitter.get().op(qualified(name), *args, **kwargs)


def binary(name: str, left: Operand, right: Operand) -> Tensor:
    """Picks the overload that fits: the dialect has none with a number on the left."""
    if not isinstance(left, Tensor):
        left = as_tensor(left, result_type(left, right))
    return emit(f"{name}.{'Tensor' if isinstance(right, Tensor) else 'Scalar'}", left, right)


def as_tensor(value: Operand, dtype: DType) -> Tensor:
    if isinstance(value, Number):
        value = value.tensor
    return value.to(dtype) if isinstance(value, Tensor) else emit("full", [], value, dtype=dtype)


def typed_like(values: Sequence[ir.Value], models: Sequence[Tensor]) -> list[Tensor]:
    return [Tensor(value, x.shape, x.dtype) for value, x in zip(values, models, strict=True)]


def result_type(*operands: Operand) -> DType:
    """PyTorch's promotion: rank-0 tensors, then Python numbers, count only if they are of a higher category."""
    tiers: list[DType | None] = [None, None, None]
    for operand in operands:
        if isinstance(operand, Tensor):
            tier, dtype = int(operand.rank == 0), operand.dtype
        else:
            tier, dtype = 2, _DEFAULTS.get(number_dtype(operand).kind, number_dtype(operand))
        tiers[tier] = dtypes.promote(tiers[tier] or dtype, dtype)
    ranked = [dtype for dtype in tiers if dtype is not None]
    highest = max(ranked, key=lambda dtype: dtype.category)
    return next((dtype.complex for dtype in ranked if dtype.category >= 2), highest) if highest.is_complex else highest


def number_dtype(value: Number | Formula | float) -> DType:
    if isinstance(value, Number):
        return value.dtype
    if isinstance(value, complex):
        return dtypes.complex128
    if not isinstance(value, int | float | Formula):
        raise TypeError(f"expected a tensor or a number, got {type(value).__name__}")
    return dtypes.bool_ if isinstance(value, bool) else dtypes.float64 if isinstance(value, float) else dtypes.int64


def _operator(name: str) -> Callable[[Tensor, Operand], Tensor]:
    return lambda self, other: binary(name, self, other)


def _reflected(method: Callable[[Tensor, Operand], Tensor]) -> Callable[[Tensor, Operand], Tensor]:
    return lambda self, other: method(_tensor_like(other, self), self)


def _bitwise(name: str) -> Callable[[Tensor, Operand], Tensor]:
    return lambda self, other: emit(f"bitwise_{name}.Tensor", self, _tensor_like(other, self))


def _unary(name: str) -> Callable[[Tensor], Tensor]:
    return lambda self: emit(name, self)


def _tensor_like(value: Operand, other: Tensor) -> Tensor:
    return value if isinstance(value, Tensor) else as_tensor(value, result_type(value, other))


class Tensor:
    """Operators and methods mean what they mean in PyTorch, and add ops to the function being built."""

    def __init__(self, value: ir.Value, shape: Sequence[Size], dtype: DType) -> None:
        self.value = value  # of a torch tensor type, or of a builtin one once it has been lowered
        self.shape = tuple(shape)
        self.dtype = dtype

    def __repr__(self) -> str:
        return f"Tensor({list(self.shape)}, {self.dtype})"

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no value at compile time; use `where` to choose by it")

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return product(self.shape)

    def axis(self, dim: int, extra: int = 0) -> int:
        """`dim` counted from the front, in a tensor with `extra` more dimensions."""
        rank = max(self.rank + extra, 1)
        if not -rank <= dim < rank:
            raise IndexError(f"dimension {dim} is out of range for {self}")
        return dim % rank

    def axes(self, dims: int | Sequence[int] | None) -> list[int]:
        """The dimensions that a reduction over `dims` covers; naming none means all."""
        chosen = {self.axis(dim) for dim in ([dims] if isinstance(dims, int) else dims or range(self.rank))}
        return sorted(chosen) if self.rank else []

    def to(self, dtype: DType | str | int) -> Tensor:
        dtype = dtypes.lookup(dtype)
        return self if dtype is self.dtype else emit("to.dtype", self, dtype)

    def to_mlir(self) -> ir.Value:
        """As a value of a builtin tensor type, for an op that a rule creates itself."""
        return active_emitter.get().as_builtin(self)

    def from_mlir(self, value: ir.Value) -> Tensor:
        """The result of such an op. If it has this tensor's type, it takes on its dynamic sizes and signedness."""
        is_alike = value.type == self.to_mlir().type
        return Tensor(value, self.shape, self.dtype) if is_alike else active_emitter.get().adopt(value)

    def reshape(self, shape: Sequence[Size]) -> Tensor:
        return self if tuple(shape) == self.shape else emit("view", self, list(shape))

    def expand(self, shape: Sequence[Size]) -> Tensor:
        return self if tuple(shape) == self.shape else emit("broadcast_to", self, list(shape))

    def permute(self, dims: Sequence[int]) -> Tensor:
        order = [self.axis(dim) for dim in dims]
        return self if order == list(range(self.rank)) else emit("permute", self, order)

    def transpose(self, first: int, second: int) -> Tensor:
        swap = {self.axis(first): self.axis(second), self.axis(second): self.axis(first)}
        return self.permute([swap.get(dim, dim) for dim in range(self.rank)])

    def unsqueeze(self, dim: int) -> Tensor:
        dim = self.axis(dim, extra=1)
        return self.reshape([*self.shape[:dim], 1, *self.shape[dim:]])

    def narrow(self, dim: int, start: Size, length: Size) -> Tensor:
        start = start + self.shape[self.axis(dim)] if isinstance(start, int) and start < 0 else start
        return emit("slice.Tensor", self, dim, start, start + length, 1)

    def sum(self, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
        return emit("sum.dim_IntList", self, self.axes(dim), keepdim)

    def amax(self, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
        return emit("amax", self, self.axes(dim), keepdim)

    def amin(self, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
        return emit("amin", self, self.axes(dim), keepdim)

    def where(self, condition: Tensor, other: Operand) -> Tensor:
        dtype = result_type(self, other)
        return emit("where.self", condition, self.to(dtype), as_tensor(other, dtype))

    def __matmul__(self, other: Tensor) -> Tensor:
        return emit("matmul", self, other)

    def __pow__(self, other: Operand) -> Tensor:
        return emit(f"pow.Tensor_{'Tensor' if isinstance(other, Tensor) else 'Scalar'}", self, other)

    def __floordiv__(self, other: Operand) -> Tensor:
        return emit(f"div.{'Tensor' if isinstance(other, Tensor) else 'Scalar'}_mode", self, other, "floor")

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __truediv__, __mod__ = _operator("sub"), _operator("div"), _operator("remainder")
    __rsub__, __rtruediv__, __rmod__ = _reflected(__sub__), _reflected(__truediv__), _reflected(__mod__)
    __rpow__, __rfloordiv__ = _reflected(__pow__), _reflected(__floordiv__)
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __eq__: Any = _operator("eq")
    __ne__: Any = _operator("ne")
    __hash__ = object.__hash__
    __and__, __or__, __xor__ = _bitwise("and"), _bitwise("or"), _bitwise("xor")
    __lshift__, __rshift__ = _bitwise("left_shift"), _bitwise("right_shift")
    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__
    __rlshift__, __rrshift__ = _reflected(__lshift__), _reflected(__rshift__)
    __neg__, __abs__, __invert__ = _unary("neg"), _unary("abs"), _unary("bitwise_not")
    abs, floor, sqrt, rsqrt = _unary("abs"), _unary("floor"), _unary("sqrt"), _unary("rsqrt")
    exp, expm1, log, log1p = _unary("exp"), _unary("expm1"), _unary("log"), _unary("log1p")
    sin, cos, tanh = _unary("sin"), _unary("cos"), _unary("tanh")
    erf, sigmoid, relu = _unary("erf"), _unary("sigmoid"), _unary("relu")


class Number:
    """A Python number that is known only at run time and is no formula of sizes, held in a rank-0 tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    @property
    def tensor(self) -> Tensor:
        return self._tensor

    @property
    def dtype(self) -> DType:
        return self._tensor.dtype


Operand: TypeAlias = Tensor | Number | Formula | float
