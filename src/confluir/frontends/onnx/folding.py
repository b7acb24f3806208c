"""The primitive ops on small arrays. An array of objects holds size formulas, or elements yet to be known."""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from types import SimpleNamespace
from typing import Any

import numpy as np

from confluir import dtypes
from confluir.dtypes import DType
from confluir.formula import (
    Formula,
    Operation,
    Size,
    atoms,
    is_equal,
    is_nonnegative,
    is_unequal,
    maximum,
    minimum,
    terms,
)
from confluir.ir import numpy_ops
from confluir.ir.tensor import Tensor, TensorType
from confluir.runtime.signature import Guard


class Unfoldable(Exception):
    pass


# These only move the elements of their first operand, whatever those are.
_MOVES = (
    *("view", "broadcast_to", "permute", "flip", "slice", "constant_pad_nd", "cat"),
    *("index_select", "gather", "index"),
)
_ONLY_ON_NUMBERS = ("arange", "bitwise_xor", "div", "pow", "round", "floor", "ceil", "trunc", "sqrt", "reciprocal")
_OBJECTS: Any = SimpleNamespace(numpy=np.dtype(object))  # as the dtype of a move's result, it converts nothing


def _indicator(margin: Size) -> Size:
    """1 where `margin` is nonnegative, else 0."""
    return 1 if is_nonnegative(margin) else 0 if is_nonnegative(-1 - margin) else minimum(maximum(margin + 1, 0), 1)


def _on_nonnegative(function: Callable[[Size, Size], Size]) -> Callable[..., Size]:
    """Only there do the ways of rounding agree, and formulas hold."""

    def apply(a: Size, b: Size, mode: str = "") -> Size:
        if not is_nonnegative(b - 1) or not (is_nonnegative(a) or mode == "floor"):
            raise Unfoldable
        return function(a, b)

    return apply


# What each elementwise op does to formulas. A truth is a formula that is 0 or 1.
_ELEMENTWISE: dict[str, Callable[..., Size]] = {
    "add": lambda a, b, alpha: a + b * alpha,
    "sub": lambda a, b, alpha: a - b * alpha,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": lambda a: maximum(a, -a),
    "relu": lambda a: maximum(a, 0),
    "maximum": maximum,
    "minimum": minimum,
    "div_mode": _on_nonnegative(operator.floordiv),
    "remainder": lambda a, b: _on_nonnegative(operator.mod)(a, b, "floor"),
    "fmod": _on_nonnegative(operator.mod),
    "eq": lambda a, b: _indicator(is_equal(a, b)) if not is_nonnegative(is_unequal(a, b)) else 0,
    "ne": lambda a, b: _indicator(is_unequal(a, b)),
    "lt": lambda a, b: _indicator(b - a - 1),
    "le": lambda a, b: _indicator(b - a),
    "gt": lambda a, b: _indicator(a - b - 1),
    "ge": lambda a, b: _indicator(a - b),
    "where": lambda c, a, b: c * a + (1 - c) * b,
    "bitwise_and": minimum,
    "bitwise_or": maximum,
    "bitwise_not": lambda a: 1 - a,
}
_REDUCTIONS: dict[str, tuple[Callable[[Any, Any], Any], list[int]]] = {
    "sum": (operator.add, [0]),
    "prod": (operator.mul, [1]),
    "amax": (maximum, []),
    "amin": (minimum, []),
}
_MAY_OVERFLOW = ("add", "sub", "mul", "neg", "abs", "sum", "prod")
_FOLDED = {*_MOVES, *_ONLY_ON_NUMBERS, *_ELEMENTWISE, *_REDUCTIONS, "to", "full"}


def _base(name: str) -> str:
    return name.partition(".")[0] + "_mode" * name.endswith("_mode")


def can_fold(name: str) -> bool:
    return _base(name) in _FOLDED and name != "view.dtype"


def fold(name: str, operands: list[Any], result: TensorType) -> np.ndarray:
    """The tensors among the operands hold arrays in place of IR values."""
    try:
        if not _is_symbolic(operands):
            return numpy_ops.evaluate(f"aten.{name}", result, operands).value
        values = np.asarray(_fold_objects(name, operands, result), object)
        return settled(values.reshape(tuple(map(int, result.shape))), result.dtype)
    except (IndexError, ArithmeticError, ValueError) as error:  # the compiled code reports it, if it gets that far
        raise Unfoldable from error


def settled(values: np.ndarray, dtype: DType) -> np.ndarray:
    """In `dtype`, if every element is a number."""
    is_numeric = values.dtype != object or all(isinstance(item, int | float | np.number) for item in values.flat)
    return values.astype(dtype.numpy) if is_numeric else values


def with_squares_wrapped(values: np.ndarray, dtype: DType) -> np.ndarray:
    """The square of an ordinary size can pass 32 bits, so its formula wraps too, and needs no condition."""

    def wrapped(item: Any) -> Any:
        return (item + (1 << 31)) % (1 << 32) - (1 << 31) if isinstance(item, Formula) and _has_square(item) else item

    return np.asarray(_each(wrapped, [values]), object) if dtype is dtypes.int32 and values.dtype == object else values


def _has_square(size: Size) -> bool:
    """Whether any product in it grows with one symbol twice. A factor that is a truth does not grow."""
    inner = [side for atom in atoms(size) if isinstance(atom, Operation) for side in (atom.left, atom.right)]
    products = (factors for part in (size, *inner) for factors, _ in terms(part))
    growing = ([name for atom in factors if atom.interval()[1] > 1 for name in atom.free] for factors in products)
    return any(len(names) > len(set(names)) for names in growing)


def conditions_for_exactness(name: str, values: np.ndarray, dtype: DType) -> Iterator[Guard]:
    """Formulas are unbounded, while integers wrap and floats round. Under these conditions the op did neither."""
    is_narrowing = _base(name) in ("to", "full") and dtype not in (dtypes.int64, dtypes.bool_)
    if values.dtype != object or not (is_narrowing or _base(name) in _MAY_OVERFLOW):
        return
    # Half the range of int64, so that the conditions can be computed in it.
    limit = 2 << np.finfo(dtype.wide.numpy).nmant if dtype.is_float else min(int(dtype.highest), 1 << 62)
    for item in values.flat:
        if not isinstance(item, float):
            margins = limit - item, limit + item + dtype.is_integer
            message = f"{item}, which the model computes from sizes, to fit in {dtype}"
            yield from (Guard(margin, message) for margin in margins if not is_nonnegative(margin))


def _is_symbolic(operand: Any) -> bool:
    if isinstance(operand, list):
        return any(map(_is_symbolic, operand))
    return operand.value.dtype == object if isinstance(operand, Tensor) else isinstance(operand, Formula)


def _fold_objects(name: str, operands: list[Any], result: TensorType) -> Any:
    base, dtype = _base(name), result.dtype
    if base in _MOVES and not _is_symbolic(operands[1:]):
        return numpy_ops.PRIMITIVES[f"aten.{name}"](TensorType(result.shape, _OBJECTS), *operands)
    tensors = [x for x in operands if isinstance(x, Tensor)]
    if not all(isinstance(item, int | float | Formula) for x in tensors if _is_symbolic(x) for item in x.value.flat):
        raise Unfoldable
    if base == "full":
        return _each(lambda item: _converted(item, dtypes.int64, dtype), [np.full(result.shape, operands[1], object)])
    if base == "to":
        return _each(lambda item: _converted(item, tensors[0].dtype, dtype), [tensors[0].value])
    kinds = {dtype.kind, *(x.dtype.kind for x in tensors)}
    if "float" in kinds or (base.startswith("bitwise") and kinds != {"bool"}):
        raise Unfoldable
    if base in _REDUCTIONS and tensors[0].rank <= 1:
        combine, start = _REDUCTIONS[base]
        return reduce(combine, tensors[0].value.flat, *start)
    if base not in _ELEMENTWISE or any(isinstance(operand, float) for operand in operands):
        raise Unfoldable
    return _each(_ELEMENTWISE[base], [x.value if isinstance(x, Tensor) else x for x in operands])


def _converted(item: Size | float, old: DType, new: DType) -> Any:
    if not isinstance(item, Formula):
        return np.array(item, old.numpy).astype(new.numpy).item()
    if new is dtypes.bool_:
        return item if old is new else _indicator(is_unequal(item, 0))
    if new.bits < 32 or new.kind == "uint":
        raise Unfoldable
    return item


def _each(function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    def plain(item: Any) -> Any:
        return int(item) if isinstance(item, bool) else item

    objects = [np.asarray(operand, object) for operand in operands]
    return np.frompyfunc(lambda *items: function(*map(plain, items)), len(objects), 1)(*objects)
