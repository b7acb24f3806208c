"""The dynamic sizes of a trace: a symbol of ours for each, its range, and what is assumed of them together."""

import bisect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.export.graph_signature import InputKind

from confluir.formula import Size, Symbol, ceildiv, identifier, is_equal, is_nonnegative, substitute, symbols
from confluir.frontends.dynamic import Request, Requests, sizes_of
from confluir.frontends.torch.sizes.formulas import to_formula
from confluir.runtime.signature import Guard

_UNBOUNDED = 1 << 62
LEAST_TRACED = 2  # torch.export assumes a dynamic size to be neither 0 nor 1


class SizeTable:
    """Symbols are known by label, because a symbol changes with its range; for that reason, too, guards are lazy.

    `requests` is None for a program that the user exported.
    """

    def __init__(self, program: Any, names: Sequence[str], requests: Requests | None) -> None:
        nodes = {node.name: node for node in program.graph.nodes}
        specs = [spec for spec in program.graph_signature.input_specs if spec.kind is InputKind.USER_INPUT]
        self.names = list(names)
        self.inputs = [nodes[spec.arg.name] for spec in specs if not hasattr(spec.arg, "value")]
        self.examples: dict[str, int] = {}
        self.allowed: dict[str, int] = {}  # the least value that the user asked to be able to pass
        self.measured: dict[sympy.Symbol, Size] = {}  # the sizes that depend on data, once they have been met
        self._meanings: dict[sympy.Symbol, tuple[str, Request]] = {}
        self._ranges: dict[str, tuple[int, int | None]] = {}
        self._guards: list[Callable[[], Guard]] = []

        dims = list(self._dimensions(requests))
        for size, request, _ in dims:
            if request.name is not None and isinstance(size.node.expr, sympy.Symbol):
                self._meanings.setdefault(size.node.expr, (identifier(request.name), request))
        for size, _, is_number in dims:
            for variable in size.node.expr.free_symbols:
                self._add(variable, size.node.shape_env, program, is_traced=requests is not None and not is_number)
        self._honour([(size, request) for size, request, _ in dims])

    def symbol(self, label: str) -> Symbol:
        return Symbol(label, *self._ranges[label])

    def convert(self, size: Any) -> Size:
        """Raises KeyError for a size that depends on data and has not been met."""

        def meaning(variable: sympy.Symbol) -> Size:
            if variable in self.measured:
                return self.measured[variable]
            label, request = self._meanings[variable]
            return request.size(self.symbol(label).formula)

        return to_formula(size.node.expr if isinstance(size, torch.SymInt) else size, meaning)

    def learn(self, theirs: Any, size: Size) -> None:
        variable = theirs.node.expr if isinstance(theirs, torch.SymInt) else None
        if isinstance(variable, sympy.Symbol) and variable not in self._meanings:
            self.measured.setdefault(variable, size)

    def variables(self, values: Mapping[str, int]) -> dict[sympy.Symbol, int]:
        """The value of each of torch's symbols, given ours."""
        return {variable: request.size(values[label]) for variable, (label, request) in self._meanings.items()}

    def assume(self, guard: Callable[[], Guard]) -> None:
        self._guards.append(guard)

    def guards(self) -> tuple[Guard, ...]:
        made = {guard.condition: guard for guard in (make() for make in self._guards)}
        return tuple(guard for guard in made.values() if not is_nonnegative(guard.condition))

    def tighten(self) -> None:
        """Fold the guards on one symbol into its range where they can be, and forget those that the ranges imply."""
        for guard in self.guards():
            if len(used := symbols(guard.condition)) == 1:
                (symbol,) = used
                self._limit(symbol.name, *_limits_under(guard.condition, symbol, self.examples[symbol.name]))
        self._guards = [make for make in self._guards if not is_nonnegative(make().condition)]

    def admit(self, lows: Mapping[str, int]) -> None:
        """Widen the ranges to take in small sizes that were found to work."""
        self._ranges.update({label: (low, self._ranges[label][1]) for label, low in lows.items()})

    def _dimensions(self, requests: Requests | None) -> Iterator[tuple[Any, Request, bool]]:
        for position, node in enumerate(self.inputs):
            value = node.meta["val"]
            for dim, size in enumerate(sizes_of(value)):
                if isinstance(size, torch.SymInt) and size.node.expr.free_symbols:
                    yield size, requests[position].get(dim, Request()) if requests else Request(), size is value

    def _add(self, variable: sympy.Symbol, environment: Any, program: Any, *, is_traced: bool) -> None:
        label, request = self._meanings.setdefault(variable, (str(variable), Request()))
        limits = program.range_constraints.get(variable) or environment.var_to_range[variable]
        low = int(max(limits.lower, 0))
        if is_traced:
            low = max(low, LEAST_TRACED)
        elif low == LEAST_TRACED and variable.is_positive:
            low = 1  # an exported program accepts 1 where it says 2
        high = request.solve(int(limits.upper)) if limits.upper < _UNBOUNDED else None
        self._limit(label, int(ceildiv(low - request.offset, request.slope)), high)
        hint = environment.backed_var_to_val.get(variable)
        self.examples[label] = max(self._ranges[label][0], 1) if hint is None else request.solve(int(hint))
        self.allowed.setdefault(label, 0)

    def _limit(self, label: str, low: int, high: int | None) -> None:
        old_low, old_high = self._ranges.get(label, (0, None))
        highs = [bound for bound in (high, old_high) if bound is not None]
        self._ranges[label] = max(low, old_low), min(highs, default=None)

    def _honour(self, dims: Sequence[tuple[Any, Request]]) -> None:
        """Hold sizes to the user's limits, and those of one name to one value, even if the trace has related them."""
        firsts: dict[str, tuple[Any, Request]] = {}
        for size, request in dims:
            label, own = self._meanings.get(size.node.expr, (None, Request()))
            if label is not None and (own.slope, own.offset) == (request.slope, request.offset):
                self._limit(label, request.low, request.high)
                self.allowed[label] = max(self.allowed[label], request.low)
            else:
                self._assume_between(size, request)
            if request.name is not None:
                self._assume_related(size, request, *firsts.setdefault(request.name, (size, request)))

    def _assume_between(self, size: Any, request: Request) -> None:
        low = request.size(request.low)
        self.assume(lambda: Guard(self.convert(size) - low, f"{self.convert(size)} >= {low}"))
        if request.high is not None:
            high = request.size(request.high)
            self.assume(lambda: Guard(high - self.convert(size), f"{self.convert(size)} <= {high}"))

    def _assume_related(self, size: Any, request: Request, first: Any, first_request: Request) -> None:
        def guard() -> Guard:
            actual, expected = self.convert(size), request.size(first_request.solve(self.convert(first)))
            return Guard(is_equal(actual, expected), f"{actual} == {expected}")

        self.assume(guard)


def _limits_under(condition: Size, symbol: Symbol, example: int) -> tuple[int, int | None]:
    """A range that holds every value for which `condition` holds, as it does for `example`."""

    def fails(value: int) -> bool:
        return int(substitute(condition, {symbol: value})) < 0

    low = symbol.low + (symbol.low < example and fails(symbol.low))
    beyond = bisect.bisect_left(range(_UNBOUNDED), True, lo=example, key=fails)
    always_fails = is_nonnegative(-1 - substitute(condition, {symbol: Symbol(symbol.name, beyond).formula}))
    return low, beyond - 1 if beyond < _UNBOUNDED and always_fails else None
