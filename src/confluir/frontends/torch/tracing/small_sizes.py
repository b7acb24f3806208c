"""Finds out whether a trace also holds for sizes 0 and 1.

torch.export assumes that a dynamic size is at least 2, so a branch such as `if length == 0` leaves no guard behind,
while `if length > 1` leaves one even if both ways come to the same. We run the source again on fake tensors with some
sizes made small and the others symbolic, and admit such a case only if it asks just the same of torch.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from typing import Any

import sympy
import torch
from torch.types import py_sym_types

from confluir.errors import Error, UnsupportedError
from confluir.formula import Size, is_nonnegative, is_unequal, maximum, minimum, substitute, symbols
from confluir.frontends.dynamic import sizes_of
from confluir.frontends.probing.dataflow import outcome_of
from confluir.frontends.torch.sizes.formulas import to_formula
from confluir.frontends.torch.sizes.table import SizeTable
from confluir.frontends.torch.tracing.tracer import Example, Run, Tracer
from confluir.runtime.signature import Guard

_STEPS_BELOW = 3  # down to 0 from where `n - 1` is 2
_MAX_CASES = 4096
_MIN_RUNS, _STEP_BUDGET = 10, 4000  # a small program gets more runs

# The labels of the small sizes, with their values.
Case = Mapping[str, int]


class _Difference(Enum):
    SIZES = auto()
    CALLS = auto()


@dataclass(frozen=True)
class _Admitted:
    case: Case
    branches: Callable[[], list[Size]]  # what the source assumed of the other sizes in this case


@dataclass(frozen=True)
class SmallSizes:
    admitted: set[frozenset[tuple[str, int]]]  # the cases
    has_other_shapes_when_empty: bool  # at a size of 0 the source makes the traced calls, but with other sizes


def admit_small_sizes(tracer: Tracer, run: Run, sizes: SizeTable, *, together: bool = False) -> SmallSizes:
    """With `together`, sizes that may be small all at once are taken to be allowed to be so alone too."""
    lows = {label: sizes.symbol(label).low for label in sizes.examples}
    runs_left = max(_MIN_RUNS, _STEP_BUDGET // max(len(run.log.steps), 1))
    admitted: list[_Admitted] = []
    failed: list[Case] = []
    has_other_shapes = False
    for case in sorted(_cases(sizes), key=len, reverse=True) if together else _cases(sizes):
        if together and (wider := next((each for each in admitted if case.items() <= each.case.items()), None)):
            admitted.append(_Admitted(case, wider.branches))
            continue
        if runs_left == 0 or not _is_possible(sizes, case) or any(known.items() <= case.items() for known in failed):
            continue
        if not _keeps_ones(run, sizes, case):
            continue
        runs_left -= 1
        result = _try(tracer, run, sizes, case)
        if isinstance(result, _Admitted):
            admitted.append(result)
        elif 0 in case.values():  # what cannot be empty alone seldom can in company
            failed.append(case)
            has_other_shapes |= result is _Difference.SIZES

    sizes.admit({label: min([low, *(each.case.get(label, low) for each in admitted)]) for label, low in lows.items()})
    _refuse_the_rest(admitted, lows, sizes)
    return SmallSizes({frozenset(each.case.items()) for each in admitted}, has_other_shapes)


def require_same_when_static(tracer: Tracer, run: Run, examples: Sequence[Example]) -> None:
    """Unlike `isinstance`, nothing can make `type(size) is int` hold for a symbol, or `str(size)` give digits."""

    def spell(token: Any) -> str:
        return repr(_own_value(token) if isinstance(token, py_sym_types) else token)

    def differ(dynamic: Run, static: Run) -> bool:
        # A size among the results is a leaf in one run and a constant in the other.
        are_comparable = len(dynamic.log.results) == len(static.log.results)
        first, second = (outcome_of(each.log, spell, {}, {}) for each in (dynamic, static))
        return are_comparable and first.surely_differs(second)

    try:
        static = tracer.rehearse([Example.like(example.value, sizes_of(example.value), {}) for example in examples])
        # The second rules out that the trace differs only by being the first run.
        is_unlike = differ(run, static) and differ(tracer.rehearse(examples), static)
    except Error:
        return
    if is_unlike:
        problem = "the source treats a dynamic size unlike the same size as a number, as `type` or `str` would"
        raise UnsupportedError(f"{problem}; use isinstance or the size itself, or make the size static")


def _cases(sizes: SizeTable) -> list[Case]:
    """The likeliest first: sizes that are equal in the example stay equal, and few are empty."""
    small = {}
    for label in sizes.examples:
        low = sizes.symbol(label).low
        if low <= _STEPS_BELOW:
            small[label] = range(low - 1, sizes.allowed[label] - 1, -1)
    groups: dict[int, list[str]] = {}
    for label in small:
        groups.setdefault(sizes.examples[label], []).append(label)

    cases: dict[frozenset[tuple[str, int]], None] = {}
    for partition in (list(groups.values()), [[label] for label in small]):
        choices = [[None, *small[labels[0]]] for labels in partition]
        found: list[dict[str, Any]] = []
        for values in itertools.islice(itertools.product(*choices), 1, _MAX_CASES):
            pairs = zip(partition, values, strict=True)
            found.append({label: value for labels, value in pairs for label in labels if value in small[label]})
        found.sort(key=lambda case: (list(case.values()).count(0), len(case)))
        cases.update(dict.fromkeys(frozenset(case.items()) for case in found if case))
    return sorted(map(dict, cases), key=lambda case: 0 in case.values())


def _is_possible(sizes: SizeTable, case: Case) -> bool:
    values = {sizes.symbol(label): value for label, value in {**sizes.examples, **case}.items()}
    conditions = [guard.condition for guard in sizes.guards()]
    conditions += [sizes.convert(size) for node in sizes.inputs for size in sizes_of(node.meta["val"])]
    try:
        return all(int(substitute(condition, values)) >= 0 for condition in conditions)
    except ZeroDivisionError:
        return False


def _keeps_ones(run: Run, sizes: SizeTable, case: Case) -> bool:
    """The trace may have broadcast a size such as `min(n, 1)`, which only lowers while that is provably 1."""
    values = {symbol: sympy.Integer(n) for symbol, n in sizes.variables({**sizes.examples, **case}).items()}
    ones = [each for each in run.log.known_conditions() if each.is_Equality and each.rhs == 1]
    try:
        return not any(each.xreplace(values) == sympy.false for each in ones)
    except ZeroDivisionError:
        return False


def _try(tracer: Tracer, run: Run, sizes: SizeTable, case: Case) -> _Admitted | _Difference:
    values = {**sizes.examples, **case}
    traced = [node.meta["val"] for node in sizes.inputs]
    try:
        rehearsal = tracer.rehearse([_example(value, sizes, values, case) for value in traced])
        expected = run.log.evaluated(_evaluator(sizes.variables(values)))
        if difference := _difference(expected, rehearsal.log.evaluated(_own_value)):
            return difference
        pairs = zip(_all_sizes(rehearsal.inputs), _all_sizes(traced), strict=True)
        origins = {size.node._expr: origin for size, origin in pairs if isinstance(size, torch.SymInt)}

        def condition(branch: Any) -> Size:
            return to_formula(branch, lambda variable: sizes.convert(origins[variable]))

        known = {guard.condition for guard in sizes.guards()}
        new = [
            each
            for each in rehearsal.log.conditions
            if not (is_nonnegative(condition(each)) or condition(each) in known)
        ]
    except (Error, KeyError, ZeroDivisionError):  # the source fails at this size, or we cannot follow it
        return _Difference.CALLS
    return _Admitted(case, lambda: list(map(condition, new)))


def _difference(traced: Sequence[Any], rehearsed: Sequence[Any]) -> _Difference | None:
    """A traced value that depends on data covers any, such as the 0 that torch knows for `nonzero` of nothing."""
    if len(traced) != len(rehearsed):
        return _Difference.CALLS
    unlike = [(a, b) for a, b in zip(traced, rehearsed, strict=True) if a != b and not (a is None and type(b) is int)]
    if not unlike:
        return None
    return _Difference.SIZES if all(type(a) is type(b) is int for a, b in unlike) else _Difference.CALLS


def _example(traced: Any, sizes: SizeTable, values: Mapping[str, int], case: Case) -> Example:
    formulas = [sizes.convert(size) for size in sizes_of(traced)]
    shape = [int(substitute(size, {sizes.symbol(label): n for label, n in values.items()})) for size in formulas]
    dynamic = {dim: size for dim, size in enumerate(formulas) if {each.name for each in symbols(size)} - case.keys()}
    return Example.like(traced, shape, dynamic)


def _all_sizes(values: Sequence[Any]) -> list[Any]:
    return [size for value in values for size in sizes_of(value)]


def _evaluator(variables: Mapping[sympy.Symbol, int]) -> Callable[[Any], Any]:
    @cache
    def evaluate(expression: Any) -> Any:
        return _number(expression.xreplace({symbol: sympy.Integer(value) for symbol, value in variables.items()}))

    return lambda token: evaluate(token.node.expr)


def _own_value(token: Any) -> Any:
    return token.node.hint


def _number(expression: Any) -> Any:
    """None for a value that depends on data."""
    if expression.free_symbols:
        return None
    if expression in (sympy.true, sympy.false):
        return bool(expression)
    return int(expression) if expression.is_Integer else float(expression)


def _refuse_the_rest(admitted: Sequence[_Admitted], lows: Mapping[str, int], sizes: SizeTable) -> None:
    """Numbers the cases, with a digit for each size, and forbids the gaps: a formula that lists them would be huge."""
    digits = {label: low - sizes.symbol(label).low + 1 for label, low in lows.items()}

    def number(values: Mapping[str, Size]) -> Size:
        result: Size = 0
        for label, low in lows.items():
            result = result * digits[label] + low - minimum(values.get(label, low), low)
        return result

    def forbid(allowed: Size) -> None:
        sizes.assume(lambda: Guard(allowed, "sizes for which the source is known to take the path that was traced"))

    given = number({label: sizes.symbol(label).formula for label in lows})
    numbers = sorted([0, *(int(number(each.case)) for each in admitted), math.prod(digits.values())])
    for below, above in itertools.pairwise(numbers):
        if above > below + 1:
            forbid(maximum(below - given, given - above))
    for each in admitted:
        for branch in each.branches():
            forbid(maximum(is_unequal(given, number(each.case)), branch))
