"""Reads `dynamic_shapes`, in torch.export's form or with plain names, into one request for each input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.export import Dim

from confluir.errors import InputError
from confluir.frontends.torch.structure import Call
from confluir.runtime.tree import LEAF, Tree


@dataclass(frozen=True)
class Request:
    """The dynamic dimensions of one input; an integer input has only dimension 0."""

    dims: Mapping[int, Any] = field(default_factory=dict)
    is_number: bool = False

    def __bool__(self) -> bool:
        return bool(self.dims)

    def for_torch(self) -> Any:
        # A named Dim would make export fail on limits that it can find out for itself.
        dims = {dim: Dim.DYNAMIC if isinstance(spec, str) else spec for dim, spec in self.dims.items()}
        return dims[0] if self.is_number else dims or None

    def name(self, dim: int) -> str | None:
        spec = self.dims.get(dim)
        return spec if isinstance(spec, str) else getattr(getattr(spec, "root", spec), "__name__", None)

    def least(self, dim: int) -> int:
        """The smallest value that the user allows for the symbol behind this dimension."""
        spec = self.dims.get(dim)
        return int(getattr(getattr(spec, "root", spec), "min", None) or 0)

    def grown(self, example: Any) -> dict[int, int]:
        """New sizes for the dimensions whose symbol would be 0 or 1."""
        if self.is_number:
            return {}
        wanted = {dim: spec.fn(2) if hasattr(spec, "fn") else 2 for dim, spec in self.dims.items()}
        return {dim: size for dim, size in wanted.items() if example.shape[dim] < size}


def resized(example: Any, sizes: Mapping[int, int]) -> Any:
    """A dense copy, cut or repeated to these sizes. Export would merge two inputs that are one object."""
    if not isinstance(example, torch.Tensor):
        return sizes.get(0, example)
    example = example.detach()
    for dim, size in sizes.items():
        if example.shape[dim] == 0:
            example = example.new_ones((*example.shape[:dim], 1, *example.shape[dim + 1 :]))
        example = example[(slice(None),) * dim + (torch.arange(size) % example.shape[dim],)]
    return torch.empty(example.shape, dtype=example.dtype).copy_(example)


def requests_for(call: Call, dynamic_shapes: Any) -> list[Request]:
    """Also turns the integers that are asked to be dynamic into leaves of `call`."""
    if isinstance(dynamic_shapes, Mapping):
        specs = dict(dynamic_shapes)
        if call.star_args not in call.arguments and call.star_args in specs:
            specs.update(zip(call.starred, specs.pop(call.star_args) or (), strict=False))
        if call.star_kwargs not in call.arguments and call.star_kwargs in specs:
            specs.update(specs.pop(call.star_kwargs) or {})
    elif isinstance(dynamic_shapes, tuple | list) and len(dynamic_shapes) <= len(call.arguments):
        in_order = [name for name in call.positional if name in call.arguments]
        specs = dict(zip(dict.fromkeys([*in_order, *call.arguments]), dynamic_shapes, strict=False))
    elif dynamic_shapes is None:
        specs = {}
    else:
        raise InputError(f"dynamic_shapes: expected an entry for each of {list(call.arguments)}, got {dynamic_shapes}")
    if unknown := specs.keys() - call.arguments.keys():
        raise InputError(f"dynamic_shapes names {sorted(unknown)}, but the arguments are {list(call.arguments)}")

    found: list[tuple[str, Any]] = []
    call.trees = {name: _walk(tree, specs.get(name), name, found) for name, tree in call.trees.items()}
    return [_request(name, spec, leaf) for (name, spec), leaf in zip(found, call.leaves, strict=True)]


def _walk(tree: Tree, spec: Any, name: str, found: list[tuple[str, Any]]) -> Tree:
    if tree.kind == "leaf" or (type(tree.value) is int and _is_dynamic(spec)):
        found.append((name, spec))
        return LEAF
    if tree.kind == "constant":
        return tree
    if isinstance(spec, Sequence) and not isinstance(spec, str) and len(spec) == len(tree.keys):
        spec = dict(zip(tree.keys, spec, strict=True))
    if spec is not None and not (isinstance(spec, Mapping) and set(spec) <= set(tree.keys)):
        raise InputError(f"dynamic_shapes for {name!r}: expected an entry for each of {list(tree.keys)}, got {spec}")
    pairs = zip(tree.keys, tree.children, strict=True)
    children = tuple(_walk(child, (spec or {}).get(key), f"{name}[{key!r}]", found) for key, child in pairs)
    return replace(tree, children=children)


def _request(name: str, spec: Any, example: Any) -> Request:
    if not isinstance(example, torch.Tensor):
        return Request({0: spec}, is_number=True)
    if not isinstance(spec, Mapping | tuple | list | None):
        raise InputError(f"dynamic_shapes for {name!r}: expected a mapping such as {{0: 'batch'}}, got {spec!r}")
    dims = dict(spec) if isinstance(spec, Mapping) else dict(enumerate(spec or ()))
    for dim in dims:
        if not isinstance(dim, int) or not -example.dim() <= dim < example.dim():
            raise InputError(f"dynamic_shapes for {name!r}: a tensor of rank {example.dim()} has no dimension {dim!r}")
    return Request({dim % example.dim(): item for dim, item in dims.items() if _is_dynamic(item)})


def _is_dynamic(spec: Any) -> bool:
    return not (spec is None or isinstance(spec, int) or spec == Dim.STATIC)
