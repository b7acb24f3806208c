"""Guards what AOTAutograd assumes and Dynamo does not check: how an updated input overlaps the other inputs."""

from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from confluir.dynamo import fallback
from confluir.frontends.lazy.recorder import is_plain
from confluir.frontends.lazy.views import View
from confluir.frontends.torch.sandbox.source_lines import frames_of
from confluir.ir.locations import UNKNOWN
from confluir.lowering.unsupported import Refusal


class Overlap(NamedTuple):
    positions: tuple[int, int]
    offsets: tuple[int, int]
    is_one_storage: bool  # torch cannot see that two storages, as of one NumPy array, are the same memory


def guarded(
    compiled: Callable[..., Any], module: torch.fx.GraphModule, updates: Sequence[bool], *, may_fall_back: bool
) -> Callable[..., Any]:
    """`updates` says of each input that AOTAutograd kept whether the graph updates it."""
    count = len(module.graph.find_nodes(op="placeholder"))
    are_merged = len(updates) != count  # it makes one input of those that overlap
    updated = {position for position in range(count) if are_merged or updates[position]}
    traced: set[Overlap] | None = None

    def call(*values: Any) -> Any:
        nonlocal traced
        overlaps = _overlaps(values, updated)
        if traced is None:
            traced = overlaps
        is_as_traced = overlaps == traced and all(overlap.is_one_storage for overlap in overlaps)
        if is_as_traced or not (overlaps or are_merged):
            return compiled(*values)
        where = next((f"{file}:{line}" for node in module.graph.nodes for file, line in frames_of(node)), UNKNOWN)
        reason = "an input that it updates shares memory with the others in a way that was not traced"
        fallback.report([Refusal("the graph", where, reason)], allowed=may_fall_back)
        return module(*values)

    return call


def _overlaps(values: Sequence[Any], updated: Collection[int]) -> set[Overlap]:
    tensors = {n: x for n, x in enumerate(values) if type(x) in (torch.Tensor, torch.nn.Parameter) and is_plain(x)}
    storages = [tensor.untyped_storage() for tensor in tensors.values()]
    extents = sorted((storage.data_ptr(), storage.nbytes()) for storage in storages)
    if all(start + size <= following for (start, size), (following, _) in pairwise(extents)):
        return set()
    found, unfinished = set(), list[tuple[int, int]]()
    for start, position in sorted((x.const_data_ptr(), n) for n, x in tensors.items() if x.numel()):
        unfinished = [(end, other) for end, other in unfinished if end > start]
        tensor = tensors[position]
        for other in (other for _, other in unfinished if other in updated or position in updated):
            offsets = int(tensors[other].storage_offset()), int(tensor.storage_offset())
            is_one_storage = tensors[other].untyped_storage() is tensor.untyped_storage()
            found.add(Overlap((other, position), offsets, is_one_storage))
        unfinished.append((start + View.of(tensor).span * tensor.element_size(), position))
    return found
