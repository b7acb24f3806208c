"""The arguments of the example call, and the nesting of values around their tensors."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from confluir import dtypes
from confluir.errors import InputError
from confluir.runtime import tree
from confluir.runtime.tree import Adapter, Tree

_Parameter = inspect.Parameter


def describe(value: Any) -> Tree:
    leaves = torch.Tensor | np.ndarray | torch.SymInt | torch.SymFloat | torch.SymBool
    return tree.describe(value, lambda item: isinstance(item, leaves), _adapter_of)


def _adapter_of(value: Any) -> Adapter | None:
    """Classes registered with torch's pytree know best how to rebuild themselves."""
    registered = pytree.SUPPORTED_NODES.get(type(value))
    if registered is None or type(value) in (tuple, list, dict):
        return tree.default_adapter(value)
    _, context = registered.flatten_fn(value)
    if isinstance(value, Mapping):
        return Adapter(lambda given: given, lambda items: registered.unflatten_fn(list(items.values()), context))
    return Adapter(
        lambda given: list(registered.flatten_fn(given)[0]), lambda items: registered.unflatten_fn(items, context)
    )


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
        for name, leaf in zip(self.names, leaves, strict=True):
            if isinstance(leaf, torch.Tensor) and (not leaf.is_cpu or leaf.layout is not torch.strided):
                raise InputError(f"input {name!r}: expected a dense cpu tensor, got {leaf.layout} on {leaf.device}")
        return [to_torch(leaf) if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]

    def rebuild(self, leaves: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        stream = iter(leaves)
        values = [(name, argument.unflatten(stream)) for name, argument in self.trees.items()]
        return [value for _, value in values[: self._by_position]], dict(values[self._by_position :])
