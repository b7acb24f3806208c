"""One point in a nest of loops: the values of its variables, of formulas, and of addresses."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch_mlir import ir

from confluir import dtypes
from confluir.codegen.graph.expr import Argument, Atomic, Expr, Given, Indirect, Load, Store, When, find
from confluir.codegen.llvm import storage
from confluir.codegen.llvm.builder import WORD, Pointer, Value
from confluir.codegen.llvm.frame import Frame
from confluir.formula import (
    Atom,
    Interpreter,
    Size,
    Symbol,
    coefficient,
    extent,
    interval,
    is_nonnegative,
    symbols,
)
from confluir.runtime.abi import CACHE_LINE

_INDEX_OPS = {"+": "arith.addi", "*": "arith.muli", "min": "arith.minsi", "max": "arith.maxsi"}


@dataclass(frozen=True)
class Lanes:
    """`variable` has the value that it is bound to in lane 0, one more in lane 1, and so on."""

    variable: Symbol
    width: int
    mask: Value | None = None


class _Indices(Interpreter[Value]):
    """Formulas in every lane, or in the first alone."""

    def __init__(self, scope: Scope, all_lanes: bool) -> None:
        self._scope, self._all_lanes = scope, all_lanes

    def remember(self, size: Size, compute: Callable[[], Value]) -> Value:
        return self._scope.remember((size, self._all_lanes and self._scope.varies(symbols(size))), compute)

    def constant(self, value: int) -> Value:
        return self._scope.code.word(value)

    def leaf(self, atom: Atom) -> Value:
        scope = self._scope
        if isinstance(atom, Indirect):
            value = scope.value(atom.value)
            return value if atom.limit is None else value.minimum(self(atom.limit - 1)).maximum(0)
        assert isinstance(atom, Symbol)
        if self._all_lanes and scope.lanes and atom == scope.lanes.variable:
            return scope.bound[atom] + scope.code.constant(tuple(range(scope.lanes.width)), WORD, scope.lanes.width)
        return scope.bound[atom]

    def apply(self, name: str, left: Size, right: Size) -> Value:
        a, b = self(left), self(right)
        if name in ("//", "%"):
            b = b if is_nonnegative(right - 1) else b.maximum(1)
            if is_nonnegative(left):
                return a / b if name == "//" else a % b
            quotient = a.apply("arith.floordivsi", b)
            return quotient if name == "//" else a - quotient * b
        return a.apply(_INDEX_OPS[name], b)


class Scope:
    """Values are scalars, or lie across the lanes of one loop variable. An `Evaluator` also knows expressions."""

    def __init__(self, frame: Frame) -> None:
        self.frame, self.code = frame, frame.code
        self.bound: dict[Symbol, Value] = dict(frame.sizes)
        self.known: dict[Any, Value] = {}
        self.given: dict[str, Callable[[Scope], Value]] = {}
        self.lanes: Lanes | None = None
        self._block = ir.InsertionPoint.current.block

    def inner(self, bound: Mapping[Symbol, Value] | None = None, lanes: Lanes | None = None) -> Scope:
        """A scope for a nested region, whose values the code after that region cannot use."""
        scope = type(self)(self.frame)
        scope.bound, scope.known, scope.given = {**self.bound, **(bound or {})}, dict(self.known), dict(self.given)
        scope.lanes = lanes or self.lanes
        return scope

    def give(self, values: Mapping[str, Value]) -> None:
        """Supply `Given`s that are the same in all that this scope encloses."""
        for name, value in values.items():
            self.given[name] = partial(lambda value, _: value, value)

    def varies(self, free: frozenset[Symbol]) -> bool:
        return self.lanes is not None and self.lanes.variable in free

    def size(self, size: Size) -> Value:
        """A formula's value in the first lane."""
        return _Indices(self, all_lanes=False)(size)

    def in_all_lanes(self, size: Size) -> Value:
        return _Indices(self, all_lanes=True)(size)

    def value(self, expr: Expr) -> Value:
        return self.remember(expr, lambda: self.evaluate(expr))

    def evaluate(self, expr: Expr) -> Value:
        raise TypeError(f"cannot evaluate {expr}")

    def remember(self, key: Any, compute: Callable[[], Value]) -> Value:
        if key in self.known:
            return self.known[key]
        value = compute()
        if ir.InsertionPoint.current.block == self._block:  # what a nested region defines ends with it
            self.known[key] = value
        return value

    def hoist(self, *roots: Expr) -> None:
        """Evaluate here whatever needs no further loop variable."""
        seen, stack = set(), list(roots)
        while stack:
            if (expr := stack.pop()) in seen or expr in self.known:
                continue
            seen.add(expr)
            if expr.free <= self.bound.keys() and all(part.name in self.given for part in find(Given, expr)):
                self.value(expr)
            else:
                stack += _unconditional_parts(expr)

    def address(self, load: Load) -> Pointer:
        """Of the first lane's element."""
        return self._start_of(load) + self.size(load.offset)

    def stride(self, load: Load) -> Size | None:
        """From one lane's element to the next one's."""
        assert self.lanes is not None
        return coefficient(load.offset, self.lanes.variable)

    def addresses(self, load: Load) -> Pointer:
        assert self.lanes is not None
        stride, width = self.stride(load), self.lanes.width
        if isinstance(stride, int) and abs(stride) * width * 8 < 1 << 31:
            return self.address(load) + self.code.constant(
                tuple(lane * stride for lane in range(width)), dtypes.int32, width
            )
        offsets = self.in_all_lanes(load.offset)
        return self._start_of(load) + offsets.spread(width)

    def store(self, destination: Load, value: Value, *, bypasses_cache: bool = False) -> None:
        raw = storage.encode(value, destination.dtype)
        if self.lanes is None:
            self.address(destination).store(raw)
        elif bypasses_cache and self.lanes.mask is None and self.lanes.width * raw.dtype.bits >= 8 * CACHE_LINE:
            self.address(destination).store_past_cache(raw.spread(self.lanes.width))
        else:
            pointer = self.address(destination) if self.stride(destination) == 1 else self.addresses(destination)
            pointer.store(raw.spread(self.lanes.width), self.lanes.mask)

    def each(
        self,
        variable: Symbol,
        body: Callable[..., Sequence[Value] | None],
        carried: Sequence[Value] = (),
        *,
        width: int = 0,
        span: tuple[Value, Value] | None = None,
    ) -> list[Value]:
        """Run `body(scope, *carried)` over `variable`, `width` lanes at a time if that is not 0.

        A `span` must start at a multiple of `width`, and end at one or at the variable's extent.
        """
        code, length = self.code, extent(variable)

        def step(position: Value, *values: Value, mask: Value | None = None) -> Sequence[Value]:
            return (
                body(self.inner({variable: position}, Lanes(variable, width, mask) if width else None), *values) or []
            )

        start, end = span or (code.word(0), self.size(length))
        if not width or length % width == 0:
            return code.loop(start, end, width or 1, step, carried)
        whole = end & -width
        if span or interval(length)[1] >= width:
            carried = code.loop(start, whole, width, step, carried)

        def rest() -> Sequence[Value]:
            return step(whole, *carried, mask=self._first_lanes(length, width, end - whole))

        if isinstance(length, int) and not span:
            return list(rest())
        return code.branch(whole < end, rest, lambda: carried, [(value.dtype, value.width) for value in carried])

    def one_vector(
        self, variable: Symbol, body: Callable[[Scope], None], width: int, span: tuple[Value, Value]
    ) -> None:
        """Like `each`, for a span of at most `width`."""
        length, count = extent(variable), span[1] - span[0]

        def run(mask: Value | None) -> None:
            body(self.inner({variable: span[0]}, Lanes(variable, width, mask)))

        if length % width == 0:
            run(None)
        else:
            self.code.branch(count == width, lambda: run(None), lambda: run(self._first_lanes(length, width, count)))

    def _start_of(self, load: Load) -> Pointer:
        assert isinstance(load.buffer, Argument)
        return self.frame.buffer(load.buffer.position, load.dtype)

    def _first_lanes(self, length: Size, width: int, count: Value) -> Value:
        """The mask for the `count` elements that whole vectors leave over of `length`."""
        if isinstance(length, int):
            return self.code.constant(tuple(lane < length % width for lane in range(width)), dtypes.bool_, width)
        return self.code.constant(tuple(range(width)), dtypes.int32, width) < count.convert("trunci", dtypes.int32)


def _unconditional_parts(expr: Expr) -> tuple[Expr, ...]:
    """The parts that may be evaluated ahead of `expr`: not the sides of a condition, nor a place that is written."""
    if isinstance(expr, When | Store):
        return expr.args[:1]
    return (expr.value, expr.expected, expr.position) if isinstance(expr, Atomic) else expr.children
