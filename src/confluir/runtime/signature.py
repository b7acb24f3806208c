"""What a program takes and returns, and the checks that stand between a caller and native code."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from confluir.dtypes import DType
from confluir.errors import InputError
from confluir.formula import Size, Symbol, coefficient, substitute, symbols
from confluir.runtime.adapters import overwrite
from confluir.runtime.assumptions import Assumptions
from confluir.runtime.tree import Parts, Path, Tree

_NO_NESTING: dict[str, Any] = {
    "positional": (),
    "arguments": {},
    "results": Tree("tuple"),
    "defaults": {},
    "edits": (),
    "assumptions": None,
}


@dataclass(frozen=True)
class Spec:
    """A tensor; or, with `number` set, a Python integer whose value is that formula."""

    name: str
    dtype: DType
    shape: tuple[Size, ...]
    number: Size | None = None
    strides: tuple[Size, ...] = ()  # in elements, for a tensor that is used in place and need not be dense

    @property
    def sizes(self) -> tuple[Size, ...]:
        """What an argument must supply: its shape and strides, or its value."""
        return self.shape + self.strides if self.number is None else (self.number,)

    @property
    def as_pairs(self) -> Spec:
        """The same memory, with each complex number read as two real ones."""
        return Spec(self.name, self.dtype.real, (*self.shape, 2)) if self.dtype.is_complex else self

    def __str__(self) -> str:
        name = self.name if self.name.isprintable() else repr(self.name)
        return f"{name}: {self.dtype}{list(self.shape)}" if self.number is None else f"{name}: int"


@dataclass(frozen=True)
class Guard:
    """A demand on the dynamic sizes, which is met when `condition` is nonnegative."""

    condition: Size
    message: str


@dataclass(frozen=True)
class Signature:
    """The function's arguments are `inputs`, `state`, then the weights; its results are `updates`, then the outputs."""

    positional: tuple[str, ...]
    arguments: Mapping[str, Tree]
    inputs: tuple[Spec, ...]
    results: Tree
    defaults: Mapping[str, Any] = field(default_factory=dict)
    state: tuple[Spec, ...] = ()
    updates: tuple[int, ...] = ()  # the argument that each of the first results overwrites
    numbers: tuple[int, ...] = ()  # the results that the caller gets as Python numbers
    unsigned_results: tuple[int, ...] = ()
    complex_results: tuple[int, ...] = ()  # those that a lowered function returns as pairs
    guards: tuple[Guard, ...] = ()
    framework: str = "numpy"  # whose tensors to return when no input tells
    # The new contents of containers among the arguments, such as a cache. Their leaves are the last results.
    edits: tuple[tuple[Path, Tree], ...] = ()
    assumptions: Assumptions | None = None

    @cached_property
    def is_flat(self) -> bool:
        """Whether each argument is one of `inputs`, and nothing else about the arguments matters."""
        are_leaves = all(tree.kind == "leaf" and not tree.value for tree in self.arguments.values())
        return are_leaves and not (self.assumptions or self.edits or self.results.needs_arguments)

    @cached_property
    def _keywords_after(self) -> dict[int, tuple[str, ...]]:
        """For a flat signature, the names that have to follow each number of positional arguments."""
        names = tuple(self.arguments)
        counts = range(len(names) + 1) if self.is_flat else ()
        return {count: names[count:] for count in counts if names[:count] == self.positional[:count]}

    @property
    def result_count(self) -> int:
        trees = [self.results, *(tree for _, tree in self.edits)]
        return len(self.updates) + sum(len(list(tree.leaf_names(""))) for tree in trees)

    @property
    def symbols(self) -> list[Symbol]:
        return sorted({symbol for spec in self.inputs for size in spec.sizes for symbol in symbols(size)})

    @property
    def nesting(self) -> dict[str, Any]:
        """The fields that concern Python alone, and no native code."""
        return {name: getattr(self, name) for name in _NO_NESTING}

    def flat(self) -> Signature:
        return replace(self, **_NO_NESTING)

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """One value for each of `inputs`."""
        if (keywords := self._keywords_after.get(len(args))) is not None and len(keywords) == len(kwargs):
            try:
                return [*args, *map(kwargs.__getitem__, keywords)] if keywords else list(args)
            except KeyError:  # the long way has the words for it
                pass
        given = self._by_name(args, kwargs)
        leaves: list[Any] = []
        for name, tree in self.arguments.items():
            tree.flatten(given[name], name, leaves)
        if self.assumptions:
            self.assumptions.check(Parts(self.arguments, given, kwargs))
        return leaves

    def unflatten(self, leaves: Iterator[Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """What the source would return, once the caller's containers have been changed as it would change them."""
        if not (self.edits or self.results.needs_arguments):
            return self.results.unflatten(leaves)
        parts = Parts(self.arguments, self._by_name(args, kwargs), kwargs)
        result = self.results.unflatten(leaves, parts)
        edited = [(parts[path], contents.unflatten(leaves, parts)) for path, contents in self.edits]
        for container, contents in edited:
            overwrite(container, contents)
        return result

    def bind(self, shapes: Sequence[tuple[int, ...]]) -> dict[Symbol, Size]:
        """The value of each dynamic size, given the shape of each input."""
        values: dict[Symbol, Size] = {}
        for spec, shape in zip(self.inputs, shapes, strict=True):
            for size, actual in zip(spec.sizes, shape, strict=False):
                _solve(substitute(size, values), actual, values)
        for spec, shape in zip(self.inputs, shapes, strict=True):
            if tuple(substitute(size, values) for size in spec.sizes) != shape:
                known = {s: v for s, v in values.items() if any(s in symbols(size) for size in spec.sizes)}
                where = f" with {_spell(known)}" if known and len(shape) == len(spec.sizes) else ""
                what = "shape" if spec.number is None else "the value"
                raise InputError(f"input {spec.name!r}: expected {what} {list(spec.sizes)}{where}, got {list(shape)}")
        for symbol, value in values.items():
            assert isinstance(value, int)
            if value < symbol.low or (isinstance(symbol.high, int) and value > symbol.high):
                limits = f"at least {symbol.low}" if symbol.high is None else f"from {symbol.low} to {symbol.high}"
                raise InputError(f"{self.origin([symbol])}: expected {symbol} to be {limits}, got {value}")
        for guard in self.guards:
            if int(substitute(guard.condition, values)) < 0:
                used = sorted(symbols(guard.condition))
                came = _spell({symbol: values[symbol] for symbol in used})
                raise InputError(f"{self.origin(used)}: expected {guard.message}, got {came}")
        return values

    def origin(self, used: Iterable[Symbol]) -> str:
        """Names the inputs that supply these sizes."""
        wanted = set(used)
        specs = [spec for spec in self.inputs if any(symbols(size) & wanted for size in spec.sizes)]
        return "input " + ", ".join(f"{spec.name!r} {list(spec.sizes)}" for spec in specs)

    def _by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        given = dict(zip(self.positional, args, strict=False), **kwargs)
        if len(given) != len(args) + len(kwargs) or given.keys() != self.arguments.keys():
            self._reconcile(given, args, kwargs)
        return given

    def _reconcile(self, given: dict[str, Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Allow for defaults, spelled out or left out, and refuse every other difference."""
        expected = f"expected {len(self.arguments)} ({', '.join(self.arguments)})"
        if len(args) > len(self.positional):
            raise InputError(f"too many arguments: {expected}, got {len(args) + len(kwargs)}")
        for name in self.positional[: len(args)]:
            if name in kwargs:
                raise InputError(f"argument {name!r} was given both by position and by name")
        came = f"got {len(given)} ({', '.join(given)})"
        for name in [name for name in given if name not in self.arguments]:
            if name not in self.defaults:
                raise InputError(f"unexpected argument {name!r}: {expected}, {came}")
            Tree("constant", value=self.defaults[name]).flatten(given[name], name, [])
        for name, tree in self.arguments.items():
            if name not in given and (name not in self.defaults or tree.kind != "constant"):
                raise InputError(f"missing argument {name!r}: {expected}, {came}")
            given.setdefault(name, self.defaults.get(name))


def _solve(size: Size, actual: int, values: dict[Symbol, Size]) -> None:
    """Bind the one unknown of a size such as `n` or `2*n + 1`."""
    if len(symbols(size)) == 1:
        (unknown,) = symbols(size)
        slope = coefficient(size, unknown)
        if isinstance(slope, int):
            values[unknown] = (actual - substitute(size, {unknown: 0})) // slope


def _spell(values: Mapping[Symbol, Size]) -> str:
    return ", ".join(f"{symbol} = {value}" for symbol, value in values.items())
