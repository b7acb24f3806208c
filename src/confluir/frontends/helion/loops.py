"""Emits loops and branches that carry tensors. A loop counts tiles, since `affine.for` takes no symbolic step."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import affine, scf

from confluir import dtypes
from confluir.formula import (
    UNBOUNDED,
    Formula,
    Operation,
    Size,
    Symbol,
    ceildiv,
    is_nonnegative,
    substitute,
    symbols,
    terms,
)
from confluir.ir.builder import Builder
from confluir.ir.context import create
from confluir.ir.helion_dialects import PARALLEL
from confluir.ir.tensor import Tensor, typed_like
from confluir.ir.types import element_type

Carried = Sequence[Tensor]


class Loops:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._numbers = itertools.count()
        self._counters: set[Symbol] = set()  # of affine loops
        self._from_data: set[Symbol] = set()

    def measure(self, x: Tensor) -> Size:
        """A one-element tensor as a size."""
        name = Symbol(f"_d{next(self._numbers)}", UNBOUNDED)
        self._from_data.add(name)
        value = create("arith.index_cast", ir.IndexType.get(), [self._element(x.to(dtypes.int64))])
        return self._builder.define_size(name, value)

    def count(
        self, distance: Size, step: Size, carried: Carried, body: Callable[[Size, Carried], Carried], *, parallel: bool
    ) -> Carried:
        """Run `body(number, carried)` as often as `step` goes into `distance`, rounded up."""
        builder, total = self._builder, ceildiv(distance, step)
        if is_nonnegative(-total):
            return carried
        starts = [builder.as_builtin(x) for x in carried]
        counter = Symbol(f"_t{next(self._numbers)}", 0, total - 1)
        if (bound := self._affine_bound(distance, step)) is not None:
            loop = affine.AffineForOp(0, bound[0], iter_args=starts, upper_bound_operands=bound[1])
            self._counters.add(counter)
        else:
            loop = scf.ForOp(builder.index(0), builder.index(total), builder.index(1), starts)
            self._from_data.add(counter)
        if parallel:
            loop.attributes[PARALLEL] = ir.UnitAttr.get()
        with builder.region(loop.operation, loop.body):
            number = builder.define_size(counter, loop.induction_variable)
            results = body(number, typed_like(loop.inner_iter_args, carried))
            create("scf.yield" if bound is None else "affine.yield", None, self._conformed(results, carried))
        return typed_like(loop.results, carried)

    def repeat(
        self, carried: Carried, test: Callable[[Carried], Tensor], body: Callable[[Carried], Carried]
    ) -> Carried:
        starts = [self._builder.as_builtin(x) for x in carried]
        loop = scf.WhileOp([value.type for value in starts], starts)
        before, after = (region.blocks.append(*(value.type for value in starts)) for region in loop.regions)
        with self._builder.region(loop.operation, before):
            scf.ConditionOp(
                self._element(test(typed_like(before.arguments, carried)).to(dtypes.bool_)), list(before.arguments)
            )
        with self._builder.region(loop.operation, after):
            scf.YieldOp(self._conformed(body(typed_like(after.arguments, carried)), carried))
        return typed_like(loop.results, carried)

    def branch(self, test: Tensor, then: Callable[[], Carried], otherwise: Callable[[], Carried]) -> Carried:
        """The results' types are only known once the first side is built, so it is built in a placeholder."""
        condition = self._element(test.to(dtypes.bool_))
        draft = ir.Operation.create("scf.execute_region", regions=2)
        models: list[Tensor] = []
        for region, side in zip(draft.regions, (then, otherwise), strict=True):
            with self._builder.region(draft, region.blocks.append()):
                results = side()
                models = models or list(results)
                yielded = self._conformed(results, models)
                scf.YieldOp(yielded)
        op = ir.Operation.create("scf.if", [value.type for value in yielded], [condition], regions=2)
        for source, destination in zip(draft.regions, op.regions, strict=True):
            source.blocks[0].append_to(destination)
        draft.erase()
        return typed_like(op.results, models)

    def _element(self, x: Tensor) -> ir.Value:
        return create("tensor.extract", element_type(x.dtype), [self._builder.as_builtin(x.reshape([]))])

    def _conformed(self, results: Carried, models: Carried) -> list[ir.Value]:
        pairs = zip(results, models, strict=True)
        return [self._builder.as_builtin(x.to(model.dtype).expand(model.shape)) for x, model in pairs]

    def _affine_bound(self, distance: Size, step: Size) -> tuple[ir.AffineMap, list[ir.Value]] | None:
        """A map whose least result is the number of tiles; None if that depends on data, or is not affine."""
        if (symbols(distance) | symbols(step)) & self._from_data or symbols(step) & self._counters:
            return None
        dims = sorted(symbols(distance) & self._counters)
        fixed: list[Size] = []

        def invariant(size: Size) -> ir.AffineExpr:
            fixed.extend([size] if isinstance(size, Formula) and size not in fixed else [])
            return (
                ir.AffineSymbolExpr.get(fixed.index(size))
                if isinstance(size, Formula)
                else ir.AffineConstantExpr.get(size)
            )

        results = []
        for option in _options(distance):
            total = invariant(substitute(option, dict.fromkeys(dims, 0)))
            for factors, scale in terms(option):
                moving = [atom for atom in factors if not atom.free.isdisjoint(dims)]
                if len(moving) > 1 or (moving and moving[0] not in dims):
                    return None
                if moving:
                    slope = substitute(Formula(((factors, scale),)), {moving[0]: 1})
                    total += ir.AffineDimExpr.get(dims.index(moving[0])) * invariant(slope)  # type: ignore[arg-type]
            results.append(ir.AffineExpr.get_ceil_div(total, invariant(step)))
        operands: list[Any] = [self._builder.index(dim.formula) for dim in dims]
        with self._builder.outside_regions():
            operands += map(self._builder.index, fixed)
        return ir.AffineMap.get(len(dims), len(fixed), results), operands


def _options(size: Size) -> list[Size]:
    """Formulas of which `size` is the least."""
    for factors, scale in terms(size):
        if scale > 0 and len(factors) == 1 and isinstance(atom := factors[0], Operation) and atom.name == "min":
            return [option for side in (atom.left, atom.right) for option in _options(substitute(size, {atom: side}))]
    return [size]
