"""The primitive ops on small NumPy arrays. An array of objects holds size formulas, or elements yet to be known."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from confluir.dtypes import DType
from confluir.formula import Formula, Size, is_equal, is_nonnegative, is_unequal, maximum, minimum


class Unfoldable(Exception):
    pass


def _slice(x: np.ndarray, dim: int, start: Any, end: Any, step: Any) -> np.ndarray:
    if any(isinstance(bound, Formula) for bound in (start, end, step)):
        raise Unfoldable
    return x[(slice(None),) * (dim % x.ndim) + (slice(start, end, step),)]


def _pad(x: np.ndarray, amounts: Sequence[Any], value: Any) -> np.ndarray:
    if not all(isinstance(amount, int) and amount >= 0 for amount in amounts):
        raise Unfoldable
    pairs = list(zip(amounts[-2::-2], amounts[::-2], strict=True))
    return np.pad(x, [(0, 0)] * (x.ndim - len(pairs)) + pairs, constant_values=value)


def _numeric(x: np.ndarray) -> np.ndarray:
    if x.dtype == object:
        raise Unfoldable
    return x


# These only move elements, whatever those are. Each gets the result's shape first.
_MOVES: dict[str, Callable[..., Any]] = {
    "view": lambda shape, x, _: x.reshape(shape),
    "broadcast_to": lambda shape, x, _: np.broadcast_to(x, shape),
    "full": lambda shape, _, value, *__: np.full(shape, value, object if isinstance(value, Formula) else None),
    "arange": lambda shape, *_: np.arange(shape[0]),
    "permute": lambda _, x, dims: x.transpose(dims),
    "flip": lambda _, x, dims: np.flip(x, dims),
    "slice.Tensor": lambda _, *operands: _slice(*operands),
    "constant_pad_nd": lambda _, *operands: _pad(*operands),
    "cat": lambda _, parts, dim: np.concatenate(parts, dim),
    "index_select": lambda _, x, dim, index: np.take(x, _numeric(index).reshape(-1), dim),
    "gather": lambda _, x, dim, index, __: np.take_along_axis(x, _numeric(index), dim),
    "index.Tensor_hacked_twin": lambda _, x, indices: x[tuple(map(_numeric, indices))],
}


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


def _divide(a: np.ndarray, b: np.ndarray, mode: str) -> np.ndarray:
    if not np.all(b):
        raise Unfoldable
    return a // b if mode == "floor" else (a - np.fmod(a, b)) // b


# For each elementwise op: what it does to numbers, and to formulas. A truth is a formula that is 0 or 1.
_ELEMENTWISE: dict[str, tuple[Callable[..., Any], Callable[..., Size] | None]] = {
    "add": (lambda a, b, alpha: a + b * alpha, lambda a, b, alpha: a + b * alpha),
    "sub": (lambda a, b, alpha: a - b * alpha, lambda a, b, alpha: a - b * alpha),
    "mul": (operator.mul, operator.mul),
    "neg": (operator.neg, operator.neg),
    "abs": (np.abs, lambda a: maximum(a, -a)),
    "relu": (lambda a: np.maximum(a, 0), lambda a: maximum(a, 0)),
    "maximum": (np.maximum, maximum),
    "minimum": (np.minimum, minimum),
    "div_mode": (_divide, _on_nonnegative(operator.floordiv)),
    "remainder": (np.remainder, lambda a, b: _on_nonnegative(operator.mod)(a, b, "floor")),
    "fmod": (np.fmod, _on_nonnegative(operator.mod)),
    "eq": (operator.eq, lambda a, b: _indicator(is_equal(a, b)) if not is_nonnegative(is_unequal(a, b)) else 0),
    "ne": (operator.ne, lambda a, b: _indicator(is_unequal(a, b))),
    "lt": (operator.lt, lambda a, b: _indicator(b - a - 1)),
    "le": (operator.le, lambda a, b: _indicator(b - a)),
    "gt": (operator.gt, lambda a, b: _indicator(a - b - 1)),
    "ge": (operator.ge, lambda a, b: _indicator(a - b)),
    "where": (np.where, lambda c, a, b: c * a + (1 - c) * b),
    "bitwise_and": (operator.and_, minimum),
    "bitwise_or": (operator.or_, maximum),
    "bitwise_not": (operator.invert, lambda a: 1 - a),
    "bitwise_xor": (operator.xor, None),
    "div": (np.true_divide, None),
    "pow": (np.power, None),
    "round": (np.rint, None),
    **{name: (getattr(np, name), None) for name in ("floor", "ceil", "trunc", "sqrt", "reciprocal")},
}
_REDUCTIONS: dict[str, tuple[Callable[[Any, Any], Any], list[int]]] = {
    "sum": (operator.add, [0]),
    "prod": (operator.mul, [1]),
    "amax": (maximum, []),
    "amin": (minimum, []),
}


def _base(name: str) -> str:
    return name.partition(".")[0] + "_mode" * name.endswith("_mode")


def can_fold(name: str) -> bool:
    return name in _MOVES or name == "to.dtype" or _base(name) in _ELEMENTWISE or _base(name) in _REDUCTIONS


def fold(name: str, operands: list[Any], kinds: Sequence[DType], shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    """`kinds` are the dtypes of the operands that are tensors."""
    try:
        with np.errstate(all="ignore"):
            return settled(np.asarray(_fold(name, operands, kinds, shape, dtype)).reshape(shape), dtype)
    except (IndexError, OverflowError, ValueError) as error:  # the compiled code reports it, if it gets that far
        raise Unfoldable from error


def settled(values: np.ndarray, dtype: DType) -> np.ndarray:
    """In `dtype`, if every element is a number."""
    is_numeric = values.dtype != object or all(isinstance(item, int | float | np.number) for item in values.flat)
    return values.astype(dtype.numpy) if is_numeric else values


def _fold(name: str, operands: list[Any], kinds: Sequence[DType], shape: tuple[int, ...], dtype: DType) -> Any:
    if name in _MOVES:
        return _MOVES[name](shape, *operands)
    arrays = [np.asarray(x) for x in operands if isinstance(x, np.ndarray | Formula)]
    symbolic = [x for x in arrays if x.dtype == object]
    if not all(isinstance(item, int | float | Formula) for x in symbolic for item in x.flat):
        raise Unfoldable
    if name == "to.dtype":
        if symbolic and (dtype.bits < 32 or dtype.kind == "uint"):
            if dtype.kind != "bool":
                raise Unfoldable
            return _each(lambda a: a if kinds[0] is dtype else _indicator(is_unequal(a, 0)), operands[:1])
        return operands[0]
    is_bitwise = name.startswith("bitwise")
    if symbolic and any(kind.is_float or (is_bitwise and kind.kind != "bool") for kind in (*kinds, dtype)):
        raise Unfoldable
    if _base(name) in _REDUCTIONS:
        return _reduce(_base(name), operands[0], operands[1])
    on_numbers, on_formulas = _ELEMENTWISE[_base(name)]
    if not symbolic:
        return on_numbers(*operands)
    if on_formulas is None:
        raise Unfoldable
    return _each(on_formulas, operands)


def _each(function: Callable[..., Size], operands: Sequence[Any]) -> Any:
    def plain(item: Any) -> Any:
        return int(item) if isinstance(item, bool | np.generic) else item

    objects = [np.asarray(operand, object) for operand in operands]
    return np.asarray(np.frompyfunc(lambda *items: function(*map(plain, items)), len(objects), 1)(*objects), object)


def _reduce(name: str, x: np.ndarray, dims: Any) -> Any:
    if x.dtype != object:
        return getattr(np, name)(x, tuple(np.atleast_1d(dims)) if x.ndim else None)
    if x.ndim > 1:
        raise Unfoldable
    combine, start = _REDUCTIONS[name]
    return np.array(reduce(combine, x.flat, *start), object)
