"""The arguments of the example call, and the nesting of values around their tensors."""

import gc
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from confluir import dtypes
from confluir.errors import InputError, UnsupportedError
from confluir.runtime import tree
from confluir.runtime.adapters import Adapter, default_adapter
from confluir.runtime.tree import LEAF, Path, Tree

_Parameter = inspect.Parameter
_LEAVES = torch.Tensor | np.ndarray | torch.SymInt | torch.SymFloat | torch.SymBool


def describe(value: Any, references: Mapping[int, Path] | None = None) -> Tree:
    """`references` has the path among the arguments for objects, by id, that are not to be described again."""

    def end_of(item: Any) -> Tree | None:
        if references and id(item) in references:
            return Tree("reference", value=references[id(item)])
        return LEAF if isinstance(item, _LEAVES) else None

    described = tree.describe(value, end_of, adapter_of)
    _require_no_hidden_tensors(described)
    return described


def adapter_of(value: Any) -> Adapter | None:
    """Classes registered with torch's pytree know best how to rebuild themselves."""
    registered = pytree.SUPPORTED_NODES.get(type(value))
    if registered is None or type(value) in (tuple, list, dict, torch.Size):
        return default_adapter(value)
    _, context = registered.flatten_fn(value)
    if isinstance(value, Mapping):
        return Adapter(lambda given: given, lambda items: registered.unflatten_fn(list(items.values()), context))
    return Adapter(
        lambda given: list(registered.flatten_fn(given)[0]), lambda items: registered.unflatten_fn(items, context)
    )


def _require_no_hidden_tensors(described: Tree) -> None:
    """Taken for a constant, a set or a generator of tensors would keep those of the trace."""
    for child in described.children:
        _require_no_hidden_tensors(child)
    if described.kind == "constant" and not callable(described.value) and not inspect.ismodule(described.value):
        value = described.value
        if inspect.isgenerator(value) or any(isinstance(item, _LEAVES) for item in gc.get_referents(value)):
            kinds = "a tuple, list, dict or dataclass"
            raise UnsupportedError(f"cannot take or return tensors in a {type(value).__name__}; use {kinds}")


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Without a copy, if the tensor is dense."""
    dtype = dtypes.lookup(str(tensor.dtype).removeprefix("torch."))
    dense = tensor.detach().resolve_neg().contiguous()
    return dense.view(torch.int16).numpy().view(dtype.numpy) if dtype is dtypes.bfloat16 else dense.numpy()


def to_torch(array: np.ndarray) -> torch.Tensor:
    if dtypes.lookup(array.dtype.name) is dtypes.bfloat16:
        return torch.from_numpy(np.array(array).view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(np.array(array))


class Call:
    """The example arguments, under the names that the source gives them."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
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
        self.trees = {name: describe(value) for name, value in self.arguments.items()}
        self._by_position = len(args)

    @property
    def names(self) -> list[str]:
        return [leaf for name, argument in self.trees.items() for leaf in argument.leaf_names(name)]

    @property
    def leaves(self) -> list[Any]:
        leaves: list[Any] = []
        for name, argument in self.trees.items():
            argument.flatten(self.arguments[name], name, leaves)
        return [_as_example(name, leaf) for name, leaf in zip(self.names, leaves, strict=True)]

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


def _as_example(name: str, leaf: Any) -> Any:
    """Refuses the tensors that no executable would accept."""
    if isinstance(leaf, int):
        return leaf
    if isinstance(leaf, torch.Tensor) and (not leaf.is_cpu or leaf.layout != torch.strided or leaf.is_nested):
        came = f"{'a nested tensor' if leaf.is_nested else leaf.layout} on {leaf.device}"
        raise InputError(f"input {name!r}: expected a dense tensor on the cpu, got {came}")
    try:
        dtypes.lookup(str(leaf.dtype).removeprefix("torch."))
    except UnsupportedError as error:
        raise UnsupportedError(f"input {name!r}: {error}") from None
    return to_torch(leaf) if isinstance(leaf, np.ndarray) else leaf
