"""Loop variables, and the arithmetic between indices and flat offsets."""

import itertools
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from confluir.formula.algebra import Formula, Operation, Size, Symbol, interval, substitute, symbols, terms

# Where a heuristic needs a number for a dynamic size, it assumes this one.
_TYPICAL_SIZE = 64

_serial = itertools.count()


def loop_variable(extent: Size, name: str | None = None) -> Symbol:
    """A variable that runs from 0 up to `extent`; a fresh one unless it is named."""
    return _named_variable(extent, name) if name else Symbol(f"i{next(_serial):09}", 0, _plus(extent, -1), varies=True)


@lru_cache(maxsize=1 << 10)
def _named_variable(extent: Size, name: str) -> Symbol:
    return Symbol(name, 0, extent - 1, varies=True)


@lru_cache(maxsize=1 << 10, typed=True)
def _plus(size: Size, step: int) -> Size:
    """A program has many loops, but few extents."""
    return size + step


def extent(variable: Symbol) -> Size:
    assert variable.high is not None
    return _plus(variable.high, 1)


def loop_symbols(size: Size) -> frozenset[Symbol]:
    return frozenset([symbol for symbol in symbols(size) if symbol.varies])


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total *= size
    return total


def row_major_strides(shape: Sequence[Size]) -> tuple[Size, ...]:
    strides: list[Size] = [1] * len(shape)
    for dim in reversed(range(1, len(shape))):
        strides[dim - 1] = strides[dim] * shape[dim]
    return tuple(strides)


def span_of(shape: Iterable[Any], strides: Iterable[Any]) -> Any:
    """How many places there are from a tensor's first element through its last. Sizes may be torch's symbols too."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def linearize(index: Sequence[Size], shape: Sequence[Size]) -> Size:
    offset: Size = 0
    for position, size in zip(index, shape, strict=True):
        offset = offset * size + position
    return recombine(offset)


def delinearize(offset: Size, shape: Sequence[Size]) -> tuple[Size, ...]:
    """The index of the element at `offset`, which must lie within `shape`."""
    index: list[Size] = []
    for dim, (size, stride) in enumerate(zip(shape, row_major_strides(shape), strict=True)):
        outermost = all(outer == 1 for outer in shape[:dim])
        index.append(0 if size == 1 else offset // stride if outermost else offset // stride % size)
    return tuple(index)


def recombine(size: Size) -> Size:
    """Turn `d*(x // d) + x % d` back into `x`, which undoes `delinearize` wherever the strides allow it."""
    if not isinstance(size, Formula) or isinstance(size.atom, Symbol):
        return size
    for factors, scale in terms(size):
        for position, atom in enumerate(factors):
            if isinstance(atom, Operation) and atom.name == "%":
                weight = product([scale, *(other.formula for other in factors[:position] + factors[position + 1 :])])
                rewritten = size + weight * (atom.left - atom.right * (atom.left // atom.right) - atom.formula)
                if _divisions(rewritten) < _divisions(size):
                    return recombine(rewritten)
    return size


@lru_cache(maxsize=1 << 10)
def estimate(size: Size) -> int:
    """A typical value, for decisions that affect speed alone."""
    if not isinstance(size, Formula):
        return size
    bounds = {symbol: interval(symbol.formula) for symbol in size.free}
    typical = substitute(size, {s: int(max(low, min(high, _TYPICAL_SIZE))) for s, (low, high) in bounds.items()})
    return typical if isinstance(typical, int) else _TYPICAL_SIZE


def _divisions(size: Size) -> int:
    return sum(isinstance(atom, Operation) and atom.varies for factors, _ in terms(size) for atom in factors)
