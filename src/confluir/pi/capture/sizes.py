"""The symbols of the dynamic sizes, and the ranges that a trace finds for them."""

import keyword
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from confluir.errors import CompileError
from confluir.formula import Size, Symbol, is_nonnegative, substitute, symbol, symbols
from confluir.frontends.dynamic import Request, Requests, sizes_of

_LARGEST = 1 << 40


@dataclass(frozen=True)
class _Variable:
    low: int
    high: int | None
    example: int
    origin: str
    required: bool


class DynamicSizes:
    """A trace is repeated whenever it narrows a range, since narrower ranges give simpler formulas."""

    def __init__(self, names: Sequence[str], leaves: Sequence[Any], requests: Requests) -> None:
        self._shapes = [sizes_of(leaf) for leaf in leaves]
        self._variables: dict[str, _Variable] = {}
        self._requests: list[dict[int, tuple[str, Request]]] = []
        labels: dict[Any, str] = {}
        for position, (name, leaf, dims) in enumerate(zip(names, leaves, requests, strict=True)):
            self._requests.append({})
            for dim, request in dims.items():
                key = request.name or (position, dim)
                if key not in labels:
                    labels[key] = _label(request.name or f"size{len(labels)}", labels.values())
                    origin = repr(name) if isinstance(leaf, int) else f"dimension {dim} of {name!r}"
                    example = request.solve(self._shapes[position][dim])
                    self._variables[labels[key]] = _Variable(0, None, example, origin, request.required)
                self._narrow(labels[key], request.low, request.high)
                self._requests[-1][dim] = labels[key], request

    @property
    def examples(self) -> dict[Symbol, Size]:
        return {Symbol(label, v.low, v.high): v.example for label, v in self._variables.items()}

    def shape_of(self, position: int) -> tuple[Size, ...]:
        shape = list(self._shapes[position])
        for dim, (label, request) in self._requests[position].items():
            if variable := self._variables.get(label):
                shape[dim] = request.size(symbol(label, variable.low, variable.high))
        return tuple(shape)

    def exclude_empty(self) -> bool:
        """Whether anything changed. Only once a size is at least 1 is that of `x[:, :1]` known to be 1."""
        return any([self._narrow(label, 1, None) for label, v in self._variables.items() if v.example])  # noqa: C419

    def make_optional_ones_static(self) -> bool:
        """Whether anything changed. A size of 1 that need not be dynamic may be there to broadcast."""
        optional = [label for label, v in self._variables.items() if not v.required and v.example <= 1]
        for label in optional:
            del self._variables[label]
        return bool(optional)

    def learn(self, guard_lines: Mapping[Size, str], fixed: Mapping[Symbol, str]) -> bool:
        """Take in what a trace found. Returns whether it has to be repeated."""
        before = dict(self._variables)
        for name, line in fixed.items():
            self._fix(name.name, line)
        for condition, line in guard_lines.items():
            (name, *others) = symbols(condition)
            if not others and name.name in self._variables:
                variable = self._variables[name.name]
                self._narrow(name.name, *_range_of(condition, name, variable.example))
                narrowed = self._variables[name.name]
                if narrowed != variable and narrowed.high is not None and narrowed.high <= max(narrowed.low, 1):
                    self._fix(name.name, line)
        return self._variables != before

    def _fix(self, label: str, line: str) -> None:
        variable = self._variables.pop(label)
        if variable.required:
            advice = "; give an example in which it is at least 2" if variable.example <= 1 else ""
            raise CompileError(f"{variable.origin} cannot be dynamic: the code at {line} fixes its value{advice}")

    def _narrow(self, label: str, low: int, high: int | None) -> bool:
        old = self._variables[label]
        highs = [bound for bound in (old.high, high) if bound is not None]
        self._variables[label] = replace(old, low=max(old.low, low), high=min(highs, default=None))
        return self._variables[label] != old


def _label(wanted: str, taken: Iterable[str]) -> str:
    """Formulas are saved as Python expressions, so a symbol's name must be an identifier."""
    label = "".join(letter if letter.isascii() and letter.isalnum() else "_" for letter in wanted).lstrip("_")
    label = label if label.isidentifier() and not keyword.iskeyword(label) else f"size_{label}"
    while label in (*taken, "min", "max"):
        label += "_"
    return label


def _range_of(condition: Size, name: Symbol, example: int) -> tuple[int, int | None]:
    """Bounds outside which `condition` provably fails. It holds at `example`."""

    def fails_between(low: int, high: int | None) -> bool:
        values = low if low == high else symbol("_outside", low, high)
        return is_nonnegative(-1 - substitute(condition, {name: values}))

    def first(is_past: Any, low: int, high: int) -> int:
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if is_past(middle) else (middle + 1, high)
        return low

    low = first(lambda n: not fails_between(name.low, n), name.low, example)
    is_bounded = fails_between(_LARGEST, None)
    return low, first(lambda n: fails_between(n + 1, None), example, _LARGEST) if is_bounded else None
