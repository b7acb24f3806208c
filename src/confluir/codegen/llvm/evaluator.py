"""Evaluates each kind of expression."""

from collections.abc import Callable
from dataclasses import replace

from confluir import dtypes
from confluir.codegen.graph.expr import (
    Apply,
    Atomic,
    Checked,
    Compare,
    Constant,
    Expr,
    Given,
    Holds,
    Index,
    Load,
    Opaque,
    Reduce,
    Store,
    When,
    applies,
    contains,
)
from confluir.codegen.graph.folding import constant
from confluir.codegen.graph.ops import Op
from confluir.codegen.llvm import arithmetic, atomics, storage
from confluir.codegen.llvm.builder import Pointer, Value
from confluir.codegen.llvm.reduction import reduce
from confluir.codegen.llvm.scope import Lanes, Scope
from confluir.formula import coefficient

_MAX_SHUFFLED_STRIDE = 4
_NARROW = 1 << 30


class Evaluator(Scope):
    """The scope of a kernel's body."""

    def evaluate(self, expr: Expr) -> Value:
        match expr:
            case Apply():
                return self._apply(expr)
            case Load():
                return self._load(expr)
            case Constant():
                return self.code.constant(expr.value, expr.dtype.wide)
            case Index():
                return self.in_all_lanes(expr.size)
            case Holds():
                return self._holds(expr)
            case Given():
                return self.given[expr.name](self)
            case Compare():
                return self.value(expr.left).compare(expr.predicate, self.value(expr.right))
            case When():
                return self._when(expr)
            case Reduce():
                return reduce(self, expr)
            case Opaque():
                return self.value(expr.value)
            case Checked():
                return self._check(expr)
            case Store():
                self.store(expr.place, self.value(expr.value))
                return self.value(expr.value)
            case Atomic():
                return atomics.update(self.address(expr.place), expr, self.value(expr.value), self.value(expr.expected))
        return super().evaluate(expr)

    def _apply(self, expr: Apply) -> Value:
        if expr.op is Op.ADDF and expr.dtype.wide is expr.dtype:
            for term, addend in (expr.args, expr.args[::-1]):
                if applies(term, Op.MULF):
                    return self.value(term.args[0]).multiply_add(self.value(term.args[1]), self.value(addend))
        return arithmetic.compute(expr, [self.value(arg) for arg in expr.args])

    def _holds(self, expr: Holds) -> Value:
        slope = coefficient(expr.condition, self.lanes.variable) if self.lanes and self.varies(expr.free) else None
        if self.lanes is None or not isinstance(slope, int) or abs(slope) * self.lanes.width >= _NARROW:
            return self.in_all_lanes(expr.condition) >= 0
        # Comparing 32-bit lanes with one scalar takes half the registers and none of the arithmetic.
        first = self.size(expr.condition).minimum(_NARROW).maximum(-_NARROW).convert("trunci", dtypes.int32)
        needed = tuple(-slope * lane for lane in range(self.lanes.width))
        return first >= self.code.constant(needed, dtypes.int32, self.lanes.width)

    def _load(self, load: Load) -> Value:
        if self.lanes is None or not self.varies(load.free):
            return storage.decode(self.address(load).load(), load.dtype)
        stride, width, mask = self.stride(load), self.lanes.width, self.lanes.mask
        if stride == 1:
            raw = self.address(load).load(width, mask)
        elif isinstance(stride, int) and 1 < stride <= _MAX_SHUFFLED_STRIDE and width > 1:
            raw = _strided_load(self.address(load), stride, width, mask)
        else:
            raw = self.addresses(load).load(width, mask)
        return storage.decode(raw, load.dtype)

    def _when(self, expr: When) -> Value:
        condition, sides = self.value(expr.condition), (expr.if_true, expr.if_false)
        if not any(contains(side, Load, Checked) for side in sides):
            return condition.select(*map(self.value, sides))
        result = [(expr.dtype.wide, self.lanes.width if self.lanes and self.varies(expr.free) else 0)]

        def evaluated(side: Expr, lanes: Lanes | None = None) -> Callable[[], list[Value]]:
            return lambda: [self.inner(lanes=lanes).value(side).spread(result[0][1])]

        if self.lanes is None or not condition.width:
            return self.code.branch(condition, evaluated(sides[0]), evaluated(sides[1]), result)[0]
        values = []
        for side, chosen in zip(sides, (condition, ~condition), strict=True):
            if isinstance(side, Constant) or side in self.known:
                values.append(self.value(side))
                continue
            mask = chosen if self.lanes.mask is None else chosen & self.lanes.mask
            unused = evaluated(constant(0, expr.dtype))
            values += self.code.branch(mask.any(), evaluated(side, replace(self.lanes, mask=mask)), unused, result)
        return condition.select(*values)

    def _check(self, expr: Checked) -> Value:
        value, passed, *reported = map(self.value, expr.args)
        failed = ~passed & self.lanes.mask if passed.width and self.lanes and self.lanes.mask else ~passed

        def fail() -> None:
            lowest = -(1 << 63)
            picked = [failed.select(x, lowest).fold(Value.maximum) if x.width else x for x in reported]
            self.frame.fail(expr.check, picked)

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
