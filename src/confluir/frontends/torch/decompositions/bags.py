"""What `embedding_bag` keeps for its backward pass. A rule would not do, since the shapes of that follow strides."""

from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from confluir.lowering.rules.embedding import MAX, SUM

TRAINING = torch.ops.aten._embedding_bag.default

_is_inside = ContextVar("is_inside", default=False)


def _embedding_bag(
    op: Any,
    table: torch.Tensor,
    indices: torch.Tensor,
    offsets: torch.Tensor,
    by_frequency: bool = False,
    mode: int = SUM,
    is_sparse: bool = False,
    weights: torch.Tensor | None = None,
    has_last_offset: bool = False,
    padding_index: int = -1,
) -> Any:
    """The result, from the op itself; the bag of each index; the size of each bag; and the row of each maximum."""
    if _is_inside.get() or by_frequency or is_sparse or not table.is_cpu:
        return NotImplemented
    token = _is_inside.set(True)
    try:
        result, blank, *_ = op(table, indices, offsets, False, mode, False, weights, has_last_offset, padding_index)
    finally:
        _is_inside.reset(token)
    count, width = result.shape
    places = torch.arange(indices.shape[0], device=table.device)
    bags = torch.searchsorted(offsets, places.to(offsets.dtype), right=True) - 1
    counted = bags.where(indices != padding_index, count)  # what belongs to no bag goes to a spare one
    sizes = places.new_zeros(count + 1).scatter_add(0, counted, torch.ones_like(places))[:count]
    sizes = winners = places.new_zeros(count if op is TRAINING else offsets.shape[0]) if mode == SUM else sizes
    if mode == MAX:
        owners = counted.unsqueeze(1).expand(-1, width)
        loses = torch.embedding(table, indices) < torch.constant_pad_nd(result, [0, 0, 0, 1]).gather(0, owners)
        last = places.new_full([count + 1, width], indices.shape[0])
        first = last.scatter_reduce(0, owners, places.unsqueeze(1).masked_fill(loses, indices.shape[0]), "amin")
        winners = torch.constant_pad_nd(indices, [0, 1])[first[:count]]
    parts = bags[:0] if statically_known_true(blank.shape[0] == 0) else bags, sizes, winners
    return result, *(part.to(offsets.dtype, copy=True) for part in parts)


DECOMPOSITIONS = {
    op: partial(_embedding_bag, op) for op in (TRAINING, torch.ops.aten._embedding_bag_forward_only.default)
}


def uses_all_results(graph: torch.fx.Graph) -> bool:
    bags = [node for node in graph.nodes if node.op == "call_function" and "embedding_bag" in str(node.target)]
    return any(part.users and part.args[1:] != (0,) for bag in bags for part in bag.users)
