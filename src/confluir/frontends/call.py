"""The arguments of the example call, and the nesting of values around their tensors."""

import enum
import gc
import inspect
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from confluir.errors import InputError, UnsupportedError
from confluir.runtime import tree
from confluir.runtime.adapters import Adapter, default_adapter
from confluir.runtime.digests import digest_of
from confluir.runtime.tree import LEAF, Path, Tree

_Parameter = inspect.Parameter


@dataclass(frozen=True)
class Nesting:
    """What a framework takes for a tensor, and how it looks into other classes."""

    leaf_types: Any
    as_example: Callable[[str, Any], Any]  # checks a leaf of the example call, given its name
    adapter_of: Callable[[Any], Adapter | None] = default_adapter

    def describe(self, value: Any, references: Mapping[int, Path] | None = None) -> Tree:
        """`references` has the path among the arguments for objects, by id, that are not to be described again."""

        def end_of(item: Any) -> Tree | None:
            if references and id(item) in references:
                return Tree("reference", value=references[id(item)])
            return LEAF if isinstance(item, self.leaf_types) else None

        described = tree.describe(value, end_of, self.adapter_of)
        self._require_no_hidden_tensors(described)
        return described

    def _require_no_hidden_tensors(self, described: Tree) -> None:
        """Taken for a constant, a set or a generator of tensors would keep those of the trace."""
        for child in described.children:
            self._require_no_hidden_tensors(child)
        if (
            described.kind in ("constant", "set")
            and not callable(described.value)
            and not inspect.ismodule(described.value)
        ):
            value = set(described.value) if described.kind == "set" else described.value
            if inspect.isgenerator(value) or any(isinstance(item, self.leaf_types) for item in gc.get_referents(value)):
                kinds = "a tuple, list, dict or dataclass"
                raise UnsupportedError(f"cannot take or return tensors in a {type(value).__name__}; use {kinds}")


class ExampleCall:
    """The example arguments, under the names that the source gives them."""

    def __init__(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], nesting: Nesting
    ) -> None:
        try:
            signature = inspect.signature(function)
        except (TypeError, ValueError):  # built-in functions have none
            signature = inspect.signature(lambda *args, **kwargs: None)
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise InputError(f"the example arguments do not fit the source: {error}") from None
        parameters = signature.parameters.values()
        named = [p.name for p in parameters if p.kind in (_Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD)]
        self.star_args = next((p.name for p in parameters if p.kind is _Parameter.VAR_POSITIONAL), "args")
        self.star_kwargs = next((p.name for p in parameters if p.kind is _Parameter.VAR_KEYWORD), "kwargs")
        self.starred = [f"{self.star_args}[{i}]" for i in range(len(args) - len(named))]
        self.positional = (*named, *self.starred)
        self.defaults = {p.name: p.default for p in parameters if tree.is_plain(p.default)}
        self.arguments = dict(zip(self.positional, args, strict=False), **kwargs)
        self.trees = {name: _as_argument(nesting.describe(value), name) for name, value in self.arguments.items()}
        self.nesting = nesting
        self._by_position = len(args)

    @property
    def names(self) -> list[str]:
        return [leaf for name, argument in self.trees.items() for leaf in argument.leaf_names(name)]

    @property
    def leaves(self) -> list[Any]:
        leaves: list[Any] = []
        for name, argument in self.trees.items():
            argument.flatten(self.arguments[name], name, leaves)
        return [self.nesting.as_example(name, leaf) for name, leaf in zip(self.names, leaves, strict=True)]

    def around(self, leaves: Sequence[Any]) -> dict[str, Any]:
        """A copy of the arguments with other leaves."""
        stream = iter(leaves)
        return {name: argument.unflatten(stream) for name, argument in self.trees.items()}

    def spread(self, arguments: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Positional and keyword arguments, as in the example."""
        pairs = list(arguments.items())
        return [value for _, value in pairs[: self._by_position]], dict(pairs[self._by_position :])

    def rebuild(self, leaves: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        return self.spread(self.around(leaves))


def _as_argument(described: Tree, name: str) -> Tree:
    """With a digest of each constant that has contents beyond its spelling."""
    if described.kind != "constant":
        return replace(described, children=tuple(_as_argument(child, name) for child in described.children))
    value = described.value
    if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
        raise UnsupportedError(f"input {name!r}: a {type(value).__name__} is used up by reading it; pass a list")
    has_contents = callable(value) or (hasattr(value, "__dict__") and not isinstance(value, enum.Enum | io.IOBase))
    return replace(described, digest=digest_of(value)) if has_contents else described
