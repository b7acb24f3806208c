"""What `embedding_bag` keeps for its backward pass. A rule would not do, since the shapes of that follow strides."""

from typing import Any

import torch
from torch._meta_registrations import meta_embedding_bag

from confluir.lowering.rules.embedding import MAX, SUM


def embedding_bag(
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
    """The result, the bag of each index, the size of each bag, and the row that each maximum came from."""
    if by_frequency or is_sparse or not table.is_cpu:
        return NotImplemented
    operands = table, indices, offsets, by_frequency, mode, is_sparse, weights, has_last_offset, padding_index
    result, blanks = torch.ops.aten._embedding_bag_forward_only(*operands)[0], meta_embedding_bag(*operands)[1:]
    count, width = result.shape
    places = torch.arange(indices.shape[0], device=table.device)
    bags = torch.searchsorted(offsets, places.to(offsets.dtype), right=True) - 1
    counted = bags.where(indices != padding_index, count)  # what belongs to no bag goes to a spare one
    sizes = places.new_zeros(count + 1).scatter_add(0, counted, torch.ones_like(places))[:count]
    winners = torch.zeros_like(blanks[2])
    if mode == MAX:
        owners = counted.unsqueeze(1).expand(-1, width)
        loses = torch.embedding(table, indices) < torch.constant_pad_nd(result, [0, 0, 0, 1]).gather(0, owners)
        last = places.new_full([count + 1, width], indices.shape[0])
        first = last.scatter_reduce(0, owners, places.unsqueeze(1).masked_fill(loses, indices.shape[0]), "amin")
        winners = torch.constant_pad_nd(indices, [0, 1])[first[:count]]
    parts = bags[: blanks[0].shape[0]], sizes, winners
    return result, *(part.to(offsets.dtype, copy=True) for part in parts)
