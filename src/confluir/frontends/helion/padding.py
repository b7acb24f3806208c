"""Which lanes of a value are real. Its shape tells, until a reshape merges or splits a ragged dimension."""

import operator
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import torch

from confluir.errors import UnsupportedError
from confluir.formula import row_major_strides
from confluir.frontends.helion.internals import api_name
from confluir.frontends.helion.tiles import Tiles
from confluir.ir.tensor import Tensor

_RESHAPES = ("view", "reshape", "_unsafe_view", "unsqueeze", "squeeze")
_LANE_BY_LANE = ("_new_var", "convert_element_type", "expand")  # besides the ops that torch tags as pointwise


class TilePadding:
    def __init__(self, tiles: Tiles, values: dict[Any, Any]) -> None:
        self._tiles, self._values = tiles, values

    def real(self, node: Any, dims: Sequence[int]) -> Tensor | None:
        """A mask that is clear on at least the padding along `dims`; None if there is none."""
        with self._tiles.index_arithmetic():
            return _all([self._visible(node, dims), self._hidden(node, {})])

    def _visible(self, node: Any, dims: Sequence[int]) -> Tensor | None:
        return self._tiles.mask(self._values[node].shape, self._tiles.blocks_of(node.meta["val"]), dims)

    def _hidden(self, node: Any, seen: dict[Any, Tensor | None]) -> Tensor | None:
        if node not in seen:
            seen[node] = self._inherited(node, seen) if isinstance(self._values.get(node), Tensor) else None
        return seen[node]

    def _inherited(self, node: Any, seen: dict[Any, Tensor | None]) -> Tensor | None:
        name = api_name(node.target) or getattr(node.target, "_opname", "")
        if name in _LANE_BY_LANE or torch.Tag.pointwise in getattr(node.target, "tags", ()):
            return _all(self._hidden(source, seen) for source in node.all_input_nodes)
        if node.target is operator.getitem and api_name(node.args[0].target) == "split":
            # A pair counts as real if either half is, since the halves are usually combined.
            source = node.args[0].args[0]
            if (pairs := self._hidden(source, seen)) is None:
                return None
            pairs = pairs.expand(self._values[source].shape)
            return (pairs.narrow(-1, 0, 1) | pairs.narrow(-1, 1, 1)).reshape(pairs.shape[:-1])
        if name == "join":
            halves = _all(self._hidden(source, seen) for source in node.all_input_nodes)
            return None if halves is None else halves.unsqueeze(-1)
        only_adds_dims = name in ("subscript", "load") and all(entry in (None, slice(None)) for entry in node.args[1])
        if name not in (*_RESHAPES, "permute") and not only_adds_dims:
            return None
        source, kept = node.args[0], self._tiles.blocks_of(node.meta["val"])
        if name in _RESHAPES and self._visible(source, self._regrouped(source, node)) is not None:
            raise UnsupportedError("a reshape has regrouped the lanes of a tile that may be ragged")
        lost = [dim for dim, block in enumerate(self._tiles.blocks_of(source.meta["val"])) if block not in kept]
        if (mask := _all([self._visible(source, lost), self._hidden(source, seen)])) is None:
            return None
        mask = mask.expand(self._values[source].shape)
        return mask.permute(node.args[1]) if name == "permute" else mask.reshape(self._values[node].shape)

    def _regrouped(self, source: Any, result: Any) -> list[int]:
        """The dimensions whose block is still in the shape after a reshape, but now stands for other lanes."""
        before, after = (
            zip(self._tiles.blocks_of(node.meta["val"]), row_major_strides(self._values[node].shape), strict=True)
            for node in (source, result)
        )
        strides = dict(after)
        return [dim for dim, (block, stride) in enumerate(before) if strides.get(block, stride) != stride]


def _all(masks: Iterable[Tensor | None]) -> Tensor | None:
    present = [mask for mask in masks if mask is not None]
    return reduce(Tensor.__and__, present) if present else None
