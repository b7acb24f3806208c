"""Polynomials over symbols and floor divisions, simplified with the help of each symbol's range.

Simplifying and proving call each other, so they share this file. Divisors are taken to be positive, as sizes are
wherever there is an element to index; a constant negative divisor is normalized away.
"""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, ClassVar, TypeAlias, overload
from weakref import WeakValueDictionary

from confluir.errors import UnsupportedError

Monomial: TypeAlias = "tuple[Atom, ...]"

UNBOUNDED = -(1 << 63)  # the `low` of a symbol that may be any integer
_PROOF_DEPTH = 6
_NO_SYMBOLS: frozenset[Symbol] = frozenset()


class _OnePerKey(type):
    """Equal atoms are one object, so hashing and comparing them runs no Python code."""

    known: ClassVar[WeakValueDictionary[str, Atom]] = WeakValueDictionary()
    lock: Any = threading.RLock()

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        atom = super().__call__(*args, **kwargs)
        with _OnePerKey.lock:
            known = _OnePerKey.known.setdefault(atom.key, atom)
            if known is atom:
                atom.formula = Formula((((atom,), 1),))
        return known


if hasattr(os, "register_at_fork"):  # a child must not inherit the lock from another thread
    _lock = _OnePerKey.lock
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock._at_fork_reinit)


class Atom(metaclass=_OnePerKey):
    """A factor that polynomial arithmetic cannot look into. Two atoms are equal when their keys are."""

    key: str
    free: frozenset[Symbol]
    varies: bool  # whether it depends on a loop variable or on data, and not on sizes alone
    formula: Formula
    inner: tuple[Atom, ...] = ()  # the atoms of its operands, outer ones first

    def __lt__(self, other: Atom) -> bool:
        return self.key < other.key

    def interval(self) -> tuple[float, float]:
        raise NotImplementedError

    def extreme(self, upper: bool) -> Size | None:
        """A bound in terms of sizes alone."""
        raise NotImplementedError


class Symbol(Atom):
    """A size, or a loop variable, between `low` and `high` inclusive."""

    def __init__(self, name: str, low: int = 0, high: Size | None = None, *, varies: bool = False) -> None:
        self.name, self.low, self.high, self.varies = name, low, high, varies
        self.key = f"{'~' * varies}{name}[{low},{key_of(high)}]"
        self.free = frozenset([self])

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Symbol, varies=self.varies), (self.name, self.low, self.high)

    def interval(self) -> tuple[float, float]:
        low = -math.inf if self.low == UNBOUNDED else self.low
        return low, math.inf if self.high is None else interval(self.high)[1]

    def extreme(self, upper: bool) -> Size | None:
        return self.high if upper else None if self.low == UNBOUNDED else self.low


class Operation(Atom):
    """`left // right`, `left % right`, `min(left, right)` or `max(left, right)`."""

    def __init__(self, name: str, left: Size, right: Size) -> None:
        self.name, self.left, self.right = name, left, right
        self.key = f"{name}({key_of(left)},{key_of(right)})"
        self.free = symbols(left) | symbols(right)
        self.varies = _varies(left) or _varies(right)
        self.inner = atoms(left) + atoms(right)

    def __reduce__(self) -> tuple[Any, ...]:
        return Operation, (self.name, self.left, self.right)

    def __repr__(self) -> str:
        if self.name in ("min", "max"):
            return f"{self.name}({self.left}, {self.right})"
        return f"({_grouped(self.left)} {self.name} {_grouped(self.right)})"

    def interval(self) -> tuple[float, float]:
        (low, high), (other_low, other_high) = interval(self.left), interval(self.right)
        if self.name in ("min", "max"):
            pick = min if self.name == "min" else max
            return pick(low, other_low), pick(high, other_high)
        if self.name == "%":
            return 0, max(min(other_high - 1, high if low >= 0 else math.inf), 0)
        least, most = max(other_low, 1), max(other_high, 1)
        return _floor(low, most if low >= 0 else least), _floor(high, least if high >= 0 else most)

    def extreme(self, upper: bool) -> Size | None:
        left, right = _extreme(self.left, upper), _extreme(self.right, upper)
        if self.name == "%":
            return 0 if not upper else None if right is None else right - 1
        if self.name == "//" and _varies(self.right):
            return None
        return None if left is None or right is None else _OPERATIONS[self.name](left, right)


class Formula:
    """A sum of products of atoms that is not a constant: arithmetic returns those as plain `int`."""

    __slots__ = ("_hash", "_key", "atom", "atoms", "free", "terms")

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        found: tuple[Atom, ...] = ()
        free = _NO_SYMBOLS
        for factors, _ in terms:
            for atom in factors:
                found += (atom, *atom.inner)
                free = free | atom.free if free else atom.free
        self.terms, self.atoms, self.free, self._hash = terms, found, free, hash(terms)
        self._key = ""  # until `key_of` is asked
        # The atom that this formula consists of, if it is nothing more.
        self.atom = found[0] if len(terms) == 1 and terms[0][1] == 1 and len(terms[0][0]) == 1 else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Formula, (self.terms,)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        """Equality of form: two formulas that differ may still agree for some sizes."""
        return isinstance(other, Formula) and self._hash == other._hash and self.terms == other.terms

    def __repr__(self) -> str:
        text = ""
        for factors, scale in sorted(self.terms, key=lambda term: not term[0]):
            parts = [str(abs(scale))] * (abs(scale) != 1 or not factors) + [repr(atom) for atom in factors]
            text += (" - " if scale < 0 else " + ") + "*".join(parts)
        return text[3:] if text[1] == "+" else "-" + text[3:]

    def __bool__(self) -> bool:
        raise UnsupportedError(f"{self} must be known at compile time here, but it is dynamic")

    def __index__(self) -> int:
        return int(bool(self))

    def __add__(self, other: Size) -> Size:
        return self._plus(other, 1) if isinstance(other, (int, Formula)) else NotImplemented

    def _plus(self, other: Size, sign: int) -> Size:
        if isinstance(other, int):
            if not other:
                return self
            factors, constant = self.terms[0]  # which is where a constant would be
            total, rest = (sign * other, self.terms) if factors else (constant + sign * other, self.terms[1:])
            return Formula((((), total), *rest) if total else rest)
        sums = dict(self.terms)
        for factors, scale in other.terms:
            sums[factors] = sums.get(factors, 0) + sign * scale
        return _collect(sums)

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, int):
            if other in (0, 1):
                return self if other else 0
            return Formula(tuple([(factors, scale * other) for factors, scale in self.terms]))
        if not isinstance(other, Formula):
            return NotImplemented
        return _multiply(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self._plus(other, -1) if isinstance(other, (int, Formula)) else self + -other

    def __rsub__(self, other: int) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _divide(self, other)[0] if isinstance(other, int | Formula) else NotImplemented

    def __rfloordiv__(self, other: int) -> Size:
        return _divide(other, self)[0]

    def __mod__(self, other: Size) -> Size:
        return _divide(self, other)[1] if isinstance(other, int | Formula) else NotImplemented

    def __rmod__(self, other: int) -> Size:
        return _divide(other, self)[1]


Size: TypeAlias = int | Formula


def symbol(name: str, low: int = 0, high: int | None = None) -> Formula:
    return Symbol(name, low, high).formula


def terms(size: Size) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(size, Formula):
        return size.terms
    return (((), size),) if size else ()


def symbols(size: Size) -> frozenset[Symbol]:
    return size.free if isinstance(size, Formula) else _NO_SYMBOLS


def atoms(size: Size) -> tuple[Atom, ...]:
    """Every atom in `size`, outer ones first."""
    return size.atoms if isinstance(size, Formula) else ()


def substitute(size: Size, values: Mapping[Any, Size]) -> Size:
    """Replace atoms, usually symbols, and simplify."""
    if not isinstance(size, Formula) or values.keys().isdisjoint(size.atoms):
        return size
    if size.atom in values:
        return values[size.atom] + 0  # a bool becomes an int
    total: dict[Monomial, int] = {}
    for factors, scale in size.terms:
        term: Size = 1
        for atom in factors:
            if atom in values:
                term = values[atom] * term
            elif isinstance(atom, Operation) and not values.keys().isdisjoint(atom.inner):
                term = _OPERATIONS[atom.name](substitute(atom.left, values), substitute(atom.right, values)) * term
            else:
                term = atom.formula * term
        for own, own_scale in terms(term):
            total[own] = total.get(own, 0) + scale * own_scale
    return _collect(total)


def coefficient(size: Size, variable: Symbol) -> Size | None:
    """How much `size` grows with each step of `variable`, or None if that is not uniform."""
    if variable not in symbols(size):
        return 0
    slope: dict[Monomial, int] = {}
    for factors, scale in terms(size):
        others = _without(factors, (variable,))
        if any(variable in atom.free for atom in (factors if others is None else others)):
            return None
        if others is not None:
            slope[others] = scale
    return _collect(slope)


@overload
def ceildiv(a: int, b: int) -> int: ...
@overload
def ceildiv(a: Size, b: Size) -> Size: ...
def ceildiv(a: Size, b: Size) -> Size:
    return (a + b - 1) // b


def minimum(a: Size, b: Size) -> Size:
    return a if is_nonnegative(b - a) else b if is_nonnegative(a - b) else _commutative("min", a, b)


def maximum(a: Size, *others: Size) -> Size:
    for b in others:
        a = b if is_nonnegative(b - a) else a if is_nonnegative(a - b) else _commutative("max", a, b)
    return a


@lru_cache(maxsize=1 << 14)
def interval(size: Size) -> tuple[float, float]:
    """Numeric bounds, which may be infinite."""
    total_low: float = 0
    total_high: float = 0
    for factors, scale in terms(size):
        ends: list[float] = [scale]
        for atom in factors:
            ends = [a * b if a and b else 0 for a in (min(ends), max(ends)) for b in atom.interval()]
        total_low, total_high = total_low + min(ends), total_high + max(ends)
    return total_low, total_high


def forget_results() -> None:
    """Most concern the loop variables of one compile, which no other will meet."""
    for remembering in (interval, _prove, _multiply, _divide):
        remembering.cache_clear()


def is_nonnegative(size: Size) -> bool:
    """True only if `size >= 0` can be proved."""
    return size >= 0 if isinstance(size, int) else _prove(size, _PROOF_DEPTH)


@lru_cache(maxsize=1 << 14)
def _prove(size: Size, depth: int) -> bool:
    """Replace one atom after another by its least favourable bound."""
    low, high = interval(size)
    if low >= 0 or high < 0 or not depth or isinstance(size, int):
        return low >= 0
    if _varies(size):
        least = _extreme(size, upper=False)
        return least is not None and _prove(least, depth)
    atom = max((atom for factors, _ in size.terms for atom in factors), key=lambda atom: len(atom.key))
    slope, rest = _factor_out(size, atom)
    rising = _prove(slope, depth - 1)
    if not rising and not _prove(-slope, depth - 1):
        return False
    if isinstance(atom, Operation) and atom.name in ("min", "max"):
        quantifier = all if rising == (atom.name == "min") else any
        return quantifier(_prove(slope * side + rest, depth - 1) for side in (atom.left, atom.right))
    if isinstance(atom, Operation) and atom.name == "//":
        scaled = atom.left - (atom.right - 1 if rising else 0)
        # The value is an integer, so it is enough that it exceeds -1.
        return _prove(slope * scaled + (rest + 1) * atom.right - 1, depth - 1) and _prove(atom.right - 1, depth - 1)
    bound = atom.extreme(upper=not rising)
    return bound is not None and _prove(slope * bound + rest, depth - 1)


def _extreme(size: Size, upper: bool) -> Size | None:
    """A bound on `size` over all values of its loop variables."""
    total: Size = 0
    for factors, scale in terms(size):
        varying = [atom for atom in factors if atom.varies]
        fixed = _collect({tuple(atom for atom in factors if not atom.varies): 1})
        if varying:
            bound = varying[0].extreme(upper == (scale > 0))
            if bound is None or len(varying) > 1 or not is_nonnegative(fixed):
                return None
            fixed *= bound
        total += fixed * scale
    return total


@lru_cache(maxsize=1 << 14)
def _multiply(a: Formula, b: Formula) -> Size:
    total: dict[Monomial, int] = {}
    for factors, scale in a.terms:
        for other_factors, other_scale in b.terms:
            merged = tuple(sorted(factors + other_factors))
            total[merged] = total.get(merged, 0) + scale * other_scale
    return _collect(total)


@lru_cache(maxsize=1 << 14)
def _divide(a: Size, b: Size) -> tuple[Size, Size]:
    """The simplified quotient and remainder."""
    if isinstance(b, int):
        if isinstance(a, int) or b in (0, 1):
            return divmod(a, b or 1) if isinstance(a, int) else (a, 0)
        if b < 0:
            quotient, remainder = _divide(-a, -b)
            return quotient, -remainder
    quotient, rest = _long_division(a, b)
    if rest == 0 or (is_nonnegative(rest) and is_nonnegative(b - 1 - rest)):
        return quotient, rest
    if rest == -1 or (is_nonnegative(-1 - rest) and is_nonnegative(b + rest)):
        return quotient - 1, rest + b
    for factor in _common_factors(rest, b):
        high, low = _long_division(rest, factor)
        if low == 0 or (is_nonnegative(low) and is_nonnegative(factor - 1 - low)):
            inner_quotient, inner_remainder = _divide(high, _long_division(b, factor)[0])
            return quotient + inner_quotient, inner_remainder * factor + low
    whole, remainder = Operation("//", rest, b).formula, Operation("%", rest, b).formula
    constant = dict(terms(rest)).get((), 0)
    varying = rest - constant
    inner = varying.atom if isinstance(varying, Formula) else None
    if isinstance(inner, Operation) and inner.name == "//":
        return quotient + (inner.left + constant * inner.right) // (inner.right * b), remainder
    if isinstance(inner, Operation) and inner.name == "%" and constant == 0:
        times, left_over = _long_division(inner.right, b)
        if left_over == 0:
            return quotient + inner.left // b % times, inner.left % b
    return quotient + whole, remainder


def _long_division(a: Size, b: Size) -> tuple[Size, Size]:
    """`q` and `r` with `a == q*b + r`, moving into `q` every term that the leading term of `b` divides."""
    lead, lead_scale = max(terms(b), key=lambda term: (len(term[0]), term[0]))
    quotient: Size = 0
    while True:
        part: dict[Monomial, int] = {}
        for factors, scale in terms(a):
            others = _without(factors, lead)
            if others is not None and (scale % lead_scale == 0 or (not factors and isinstance(b, int))):
                part[others] = scale // lead_scale
        step = _collect(part)
        if step == 0:
            return quotient, a
        quotient, a = quotient + step, a - step * b


def _common_factors(a: Size, b: Size) -> list[Size]:
    """Proper divisors of `b` that divide some term of `a`, largest first."""
    scale = math.gcd(*(scale for _, scale in terms(b)))
    shared = [atom for atom in terms(b)[0][0] if all(atom in factors for factors, _ in terms(b))]
    found = {(tuple(sorted(set(shared) & set(factors))), math.gcd(scale, own)) for factors, own in terms(a)}
    ordered = sorted(found, key=lambda item: (len(item[0]), item[1], item[0]), reverse=True)
    return [factor for factor in (_collect(dict([item])) for item in ordered) if factor not in (1, b)]


def _without(factors: Monomial, removed: Monomial) -> Monomial | None:
    rest = list(factors)
    for atom in removed:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _factor_out(size: Size, atom: Atom) -> tuple[Size, Size]:
    return _long_division(size, atom.formula)


def _collect(total: Mapping[Monomial, int]) -> Size:
    kept = sorted([item for item in total.items() if item[1]])
    if not kept or not kept[-1][0]:
        return kept[0][1] if kept else 0
    return Formula(tuple(kept))


def _commutative(name: str, a: Size, b: Size) -> Size:
    left, right = sorted((a, b), key=key_of)
    return Operation(name, left, right).formula


def _varies(size: Size) -> bool:
    return any(atom.varies for factors, _ in terms(size) for atom in factors)


def key_of(size: Size | None) -> str:
    """Unlike its text, this tells apart symbols that have one name and different ranges."""
    if not isinstance(size, Formula):
        return str(size)
    if not size._key:
        products = ["*".join([str(scale), *[atom.key for atom in factors]]) for factors, scale in size.terms]
        size._key = "+".join(products)
    return size._key


def _grouped(size: Size) -> str:
    return f"({size})" if isinstance(size, Formula) and size.atom is None else str(size)


def _floor(a: float, b: float) -> float:
    return a if math.isinf(a) else -(a < 0) if math.isinf(b) else a // b


_OPERATIONS: dict[str, Callable[[Size, Size], Size]] = {
    "//": lambda a, b: _divide(a, b)[0],
    "%": lambda a, b: _divide(a, b)[1],
    "min": minimum,
    "max": maximum,
}
