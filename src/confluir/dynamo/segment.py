"""One native call within a graph."""

import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from confluir.api.compiler import build
from confluir.codegen.isa import target_named
from confluir.dynamo import layouts
from confluir.dynamo.extraction import boxed_dtype, capture_piece
from confluir.dynamo.layouts import Order
from confluir.dynamo.options import Options
from confluir.dynamo.partition import Piece, Sizes
from confluir.dynamo.weights import Watch, read_only
from confluir.errors import InputError
from confluir.ir.shapes import inverse
from confluir.runtime.executable import Executable

_MOST_REPACKS_IN_A_ROW = 3


class BadIndex(InputError, IndexError):
    """Code that was written for eager expects an IndexError."""


class UnforeseenSizes(Exception):
    """Native code asks more of these sizes than torch does."""


class Segment:
    """Takes the values of its piece's inputs, and returns those of its outputs."""

    def __init__(
        self, piece: Piece, sizes: Sizes, orders: Mapping[Any, Order], weights: Mapping[Any, Any], options: Options
    ) -> None:
        self._piece, self._compile = piece, partial(_Code, piece, sizes, orders, options)
        self._permuted = [(n, inverse(orders[node])) for n, node in enumerate(piece.outputs) if node in orders]
        self._code = self._compile({node: weights[node] for node in piece.inputs if node in weights})
        self._lock = threading.Lock()

    def __call__(self, *values: Any) -> list[Any]:
        with self._lock:
            executable = self._code.executable_for(values)
            if isinstance(executable, set):
                # Weights that change before every call are better off as inputs.
                steady = [position for position in self._code.frozen if position not in executable]
                self._code = self._compile({self._piece.inputs[position]: values[position] for position in steady})
                executable = self._code.latest
            inputs = self._code.inputs(values)
        try:
            results = executable(*inputs)
        except InputError as error:
            raise (BadIndex(error) if "index out of range" in str(error) else UnforeseenSizes(error)) from None
        for position, back in self._permuted:
            layouts.unpermuted(results[position], back)
        return results


@dataclass
class _Packed:
    executable: Executable
    watch: Watch
    repacks_in_a_row: int


class _Code:
    """A piece, compiled for one choice of the inputs that are weights."""

    def __init__(
        self, piece: Piece, sizes: Sizes, orders: Mapping[Any, Order], options: Options, weights: Mapping[Any, Any]
    ) -> None:
        self.frozen = [n for n, node in enumerate(piece.inputs) if node in weights]
        self._given = [n for n, node in enumerate(piece.inputs) if node not in weights]
        changes = [(orders.get(piece.inputs[n]), boxed_dtype(piece.inputs[n], sizes)) for n in self._given]
        self._conversions = [(n, order, dtype) for n, (order, dtype) in enumerate(changes) if order or dtype]
        # One graph serves every module of a class, so the weights of each are packed apart.
        self._packed: dict[tuple[int, ...], _Packed] = {}

        captured = capture_piece(piece, sizes, orders, weights)
        places = {node.name: (n, orders.get(node)) for n, node in enumerate(piece.inputs) if node in weights}
        self._stored = [
            places.get(spec.name, array) for spec, array in zip(captured.unit.weights, captured.weights, strict=True)
        ]
        values = [weights.get(node) for node in piece.inputs]
        captured = replace(captured, weights=self._arrays(values))
        self.latest = build(captured, target_named(options.target), options.thread_count(), offload=options.offload)
        self._keep([values[position] for position in self.frozen], repacks=0)

    def inputs(self, values: Sequence[Any]) -> list[Any]:
        inputs = [values[position] for position in self._given]
        for position, order, dtype in self._conversions:
            value = inputs[position]
            inputs[position] = value.permute(order) if order else torch.tensor(value, dtype=dtype, device="cpu")
        return inputs

    def executable_for(self, values: Sequence[Any]) -> Executable | set[int]:
        """Or else the positions of the weights that are not worth packing again."""
        if not self.frozen:
            return self.latest
        weights = [values[position] for position in self.frozen]
        if packed := self._packed.get(tuple(map(id, weights))):
            if not (changed := packed.watch.changed(weights)):
                packed.repacks_in_a_row = 0
                return packed.executable
            if packed.repacks_in_a_row >= _MOST_REPACKS_IN_A_ROW:
                return {self.frozen[number] for number in changed}
        self.latest = self.latest.with_weights(self._arrays(values))
        self._keep(weights, repacks=packed.repacks_in_a_row + 1 if packed else 0)
        return self.latest

    def _keep(self, weights: Sequence[torch.Tensor], repacks: int) -> None:
        key = tuple(map(id, weights))
        for weight in weights if key not in self._packed else ():
            weakref.finalize(weight, _Code._drop, weakref.ref(self), key).atexit = False
        self._packed[key] = _Packed(self.latest, Watch(weights), repacks)

    @staticmethod
    def _drop(code: "weakref.ref[_Code]", key: tuple[int, ...]) -> None:
        if (alive := code()) is not None:
            alive._packed.pop(key, None)

    def _arrays(self, values: Sequence[Any]) -> tuple[np.ndarray, ...]:
        return tuple(
            item if isinstance(item, np.ndarray) else read_only(values[item[0]], item[1]) for item in self._stored
        )
