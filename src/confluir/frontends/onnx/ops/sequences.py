"""Sequences and optionals. Their lengths and presence are known at compile time: they are lists, and None."""

from typing import Any

import numpy as np

from confluir.formula import Size
from confluir.frontends.onnx import known
from confluir.frontends.onnx.builder import tensor
from confluir.frontends.onnx.graphs import Subgraph
from confluir.frontends.onnx.ops.views import concat, pieces
from confluir.frontends.onnx.registry import converts
from confluir.ir.tensor import Tensor

converts("SequenceEmpty")(lambda *, dtype=1: [])
converts("SequenceConstruct", raw=True)(lambda *items: list(items))
converts("SequenceLength", raw=True)(lambda items: np.array(len(items), np.int64))
converts("Optional", raw=True)(lambda value=None, *, type=None: value)
converts("OptionalHasElement", raw=True)(lambda value=None: np.array(value is not None))


def _position(given: Any, items: list[Any], spare: int = 0) -> int:
    (position,) = known.ints(tensor(given))
    if not -len(items) <= position < len(items) + spare:
        raise IndexError(f"position {position} is outside a sequence of {len(items)}")
    return position + len(items) * (position < 0)


@converts("SequenceAt", raw=True)
def at(items: list[Any], position: Any) -> Any:
    return items[_position(position, items)]


@converts("SequenceInsert", raw=True)
def insert(items: list[Any], item: Any, position: Any = None) -> list[Any]:
    place = len(items) if position is None else _position(position, items, spare=1)
    return [*items[:place], item, *items[place:]]


@converts("SequenceErase", raw=True)
def erase(items: list[Any], position: Any = None) -> list[Any]:
    place = _position(np.array(-1) if position is None else position, items)
    return items[:place] + items[place + 1 :]


@converts("SequenceMap", raw=True)
def map_(items: list[Any], *others: Any, body: Subgraph, declared: int) -> tuple[list[Any], ...]:
    columns = [other if isinstance(other, list) else [other] * len(items) for other in others]
    results = [body(*row) for row in zip(items, *columns, strict=True)]
    return tuple([row[number] for row in results] for number in range(declared))


@converts("ConcatFromSequence", raw=True)
def join(items: list[Any], *, axis: int, new_axis: int) -> Tensor:
    return concat(*(tensor(item).unsqueeze(axis) if new_axis else tensor(item) for item in items), axis=axis)


@converts("SplitToSequence")
def split_to_sequence(x: Tensor, split: Tensor | None = None, *, axis: int, keepdims: int) -> list[Tensor]:
    axis = x.axis(axis)
    if split is not None and split.rank:
        return pieces(x, axis, known.sizes(split))
    length, (part,) = known.fixed(x.shape[axis]), [1] if split is None else known.ints(split)
    sizes: list[Size] = [min(part, length - start) for start in range(0, length, part)]
    parts = pieces(x, axis, sizes)
    return (
        parts
        if keepdims or split is not None
        else [part.reshape(x.shape[:axis] + x.shape[axis + 1 :]) for part in parts]
    )


@converts("OptionalGetElement", raw=True)
def element(value: Any) -> Any:
    if value is None:
        raise ValueError("the optional is empty")
    return value
