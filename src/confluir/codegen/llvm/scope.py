"""Evaluates expressions at one point in a loop nest, as scalars or across the lanes of one loop variable."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch_mlir import ir

from confluir import dtypes
from confluir.codegen.graph.expr import Expr, Indirect, loads, walk
from confluir.codegen.llvm import arithmetic, atomics, storage
from confluir.codegen.llvm.builder import WORD, Pointer, Value
from confluir.codegen.llvm.frame import Frame
from confluir.codegen.llvm.reduction import reduce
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

_MAX_SHUFFLED_STRIDE = 4
_NARROW = 1 << 30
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
    def __init__(self, frame: Frame) -> None:
        self.frame, self.code = frame, frame.code
        self.bound: dict[Symbol, Value] = dict(frame.sizes)
        self.known: dict[Any, Value] = {}
        self.given: dict[str, Callable[[Scope], Value]] = {}
        self.lanes: Lanes | None = None
        self._block = ir.InsertionPoint.current.block

    def inner(self, bound: Mapping[Symbol, Value] | None = None, lanes: Lanes | None = None) -> Scope:
        """A scope for a nested region, whose values the code after that region cannot use."""
        scope = Scope(self.frame)
        scope.bound, scope.known, scope.given = {**self.bound, **(bound or {})}, dict(self.known), dict(self.given)
        scope.lanes = lanes or self.lanes
        return scope

    def varies(self, free: frozenset[Symbol]) -> bool:
        return self.lanes is not None and self.lanes.variable in free

    def size(self, size: Size) -> Value:
        """A formula's value in the first lane."""
        return _Indices(self, all_lanes=False)(size)

    def value(self, expr: Expr) -> Value:
        return self.remember(expr, lambda: self._evaluate(expr))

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
            if expr.free <= self.bound.keys() and self._has_givens(expr):
                self.value(expr)
            else:
                stack += (
                    expr.args[1:]
                    if expr.op == "atomic"
                    else expr.args[:1]
                    if expr.op in ("when", "kept")
                    else expr.children
                )

    def address(self, load: Expr) -> Pointer:
        """Of the first lane's element."""
        return self.frame.buffer(load.detail.buffer.position, load.dtype) + self.size(load.detail.indices[0])

    def store(self, destination: Expr, value: Value, *, streams: bool = False) -> None:
        raw = storage.encode(value, destination.dtype)
        if self.lanes is None:
            self.address(destination).store(raw)
        elif streams and self.lanes.mask is None and self.lanes.width * raw.dtype.bits >= 8 * CACHE_LINE:
            self.address(destination).stream(raw.spread(self.lanes.width))
        else:
            pointer = self.address(destination) if self._stride(destination) == 1 else self._addresses(destination)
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

    def _first_lanes(self, length: Size, width: int, count: Value) -> Value:
        """The mask for the `count` elements that whole vectors leave over of `length`."""
        if isinstance(length, int):
            return self.code.constant(tuple(lane < length % width for lane in range(width)), dtypes.bool_, width)
        return self.code.constant(tuple(range(width)), dtypes.int32, width) < count.convert("trunci", dtypes.int32)

    def _has_givens(self, root: Expr) -> bool:
        return all(part.op != "given" or part.detail.name in self.given for part in walk(root))

    def _evaluate(self, expr: Expr) -> Value:
        if expr.op == "constant":
            return self.code.constant(expr.detail, expr.dtype.wide)
        if expr.op == "index":
            return _Indices(self, all_lanes=True)(expr.detail)
        if expr.op == "given":
            return self.given[expr.detail.name](self)
        if expr.op == "reduce":
            return reduce(self, expr)
        if expr.op in ("holds", "load", "when", "check", "kept", "atomic"):
            return getattr(self, f"_{expr.op}")(expr)
        if expr.op == "rounded":
            return self.value(expr.args[0])
        if expr.op == "arith.addf" and expr.dtype.wide is expr.dtype:
            for term, addend in (expr.args, expr.args[::-1]):
                if term.op == "arith.mulf":
                    return self.value(term.args[0]).multiply_add(self.value(term.args[1]), self.value(addend))
        return arithmetic.compute(expr, [self.value(arg) for arg in expr.args])

    def _holds(self, expr: Expr) -> Value:
        slope = coefficient(expr.detail, self.lanes.variable) if self.lanes and self.varies(expr.free) else None
        if self.lanes is None or not isinstance(slope, int) or abs(slope) * self.lanes.width >= _NARROW:
            return _Indices(self, all_lanes=True)(expr.detail) >= 0
        # Comparing 32-bit lanes with one scalar takes half the registers and none of the arithmetic.
        first = self.size(expr.detail).minimum(_NARROW).maximum(-_NARROW).convert("trunci", dtypes.int32)
        needed = tuple(-slope * lane for lane in range(self.lanes.width))
        return first >= self.code.constant(needed, dtypes.int32, self.lanes.width)

    def _kept(self, expr: Expr) -> Value:
        self.store(expr.args[1], self.value(expr.args[0]))
        return self.value(expr.args[0])

    def _atomic(self, expr: Expr) -> Value:
        place, value, expected, _ = expr.args
        return atomics.update(self.address(place), expr.detail, expr.dtype, self.value(value), self.value(expected))

    def _stride(self, load: Expr) -> Size | None:
        assert self.lanes is not None
        return coefficient(load.detail.indices[0], self.lanes.variable)

    def _addresses(self, load: Expr) -> Pointer:
        assert self.lanes is not None
        stride, width = self._stride(load), self.lanes.width
        if isinstance(stride, int) and abs(stride) * width * 8 < 1 << 31:
            return self.address(load) + self.code.constant(
                tuple(lane * stride for lane in range(width)), dtypes.int32, width
            )
        offsets = _Indices(self, all_lanes=True)(load.detail.indices[0])
        return self.frame.buffer(load.detail.buffer.position, load.dtype) + offsets.spread(width)

    def _load(self, load: Expr) -> Value:
        if self.lanes is None or not self.varies(load.free):
            return storage.decode(self.address(load).load(), load.dtype)
        stride, width, mask = self._stride(load), self.lanes.width, self.lanes.mask
        if stride == 1:
            raw = self.address(load).load(width, mask)
        elif isinstance(stride, int) and 1 < stride <= _MAX_SHUFFLED_STRIDE and width > 1:
            raw = _strided_load(self.address(load), stride, width, mask)
        else:
            raw = self._addresses(load).load(width, mask)
        return storage.decode(raw, load.dtype)

    def _when(self, expr: Expr) -> Value:
        condition, sides = self.value(expr.args[0]), expr.args[1:]
        if not any(loads(side) or any(part.op == "check" for part in walk(side)) for side in sides):
            return condition.select(*map(self.value, sides))
        result = [(expr.dtype.wide, self.lanes.width if self.lanes and self.varies(expr.free) else 0)]

        def evaluated(side: Expr, lanes: Lanes | None = None) -> Callable[[], list[Value]]:
            return lambda: [self.inner(lanes=lanes).value(side).spread(result[0][1])]

        if self.lanes is None or not condition.width:
            return self.code.branch(condition, evaluated(sides[0]), evaluated(sides[1]), result)[0]
        values = []
        for side, chosen in zip(sides, (condition, ~condition), strict=True):
            if side.op == "constant" or side in self.known:
                values.append(self.value(side))
                continue
            mask = chosen if self.lanes.mask is None else chosen & self.lanes.mask
            unused = evaluated(Expr("constant", expr.dtype, detail=0))
            values += self.code.branch(mask.any(), evaluated(side, replace(self.lanes, mask=mask)), unused, result)
        return condition.select(*values)

    def _check(self, expr: Expr) -> Value:
        value, passed, *reported = map(self.value, expr.args)
        failed = ~passed & self.lanes.mask if passed.width and self.lanes and self.lanes.mask else ~passed

        def fail() -> None:
            lowest = -(1 << 63)
            picked = [failed.select(x, lowest).fold(Value.maximum) if x.width else x for x in reported]
            self.frame.fail(expr.detail, picked)

        self.code.branch(failed.any(), fail)
        return value


def _strided_load(first: Pointer, stride: int, width: int, mask: Value | None) -> Value:
    """Plain loads and a shuffle, which are several times faster than a gather. Nothing past the last lane is read."""
    wanted = range(0, width * stride, stride)
    if mask is not None:
        spaced = mask.shuffle(mask.like(0), [at // stride if at in wanted else width for at in range(width * stride)])
        whole = first.load(width * stride, spaced)
        return whole.shuffle(whole, wanted)
    half = stride * width // 2
    second = wanted[-1] + 1 - half
    return first.load(half).shuffle(
        (first + second).load(half), [at if at < half else at - second + half for at in wanted]
    )
