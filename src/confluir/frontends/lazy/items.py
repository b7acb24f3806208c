"""Numbers that a captured call takes out of tensors. They stay symbolic, unless the code branches on them."""

from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from confluir.frontends.lazy.trace import Trace, TraceStep, Value
from confluir.frontends.torch.sizes.evaluation import evaluate


class Items:
    def __init__(self, trace: Trace) -> None:
        self._trace, self._environment = trace, ShapeEnv()
        self._sources: dict[sympy.Symbol, Value] = {}

    def take(self, value: Value, dtype: torch.dtype) -> Any:
        """What `item` returns for the tensor with this value."""
        environment = self._environment
        number = (
            environment.create_unbacked_symfloat() if dtype.is_floating_point else environment.create_unbacked_symint()
        )
        self._sources[number.node.expr] = self._trace.add(TraceStep((_item,), (value,)))
        self._trace.has_items = True
        return number != 0 if dtype is torch.bool else number

    def value_of(self, number: Any) -> Value:
        expression = number.node.expr
        symbols = tuple(sorted(expression.free_symbols, key=str))
        return self._trace.add(
            TraceStep((evaluate, expression, symbols), tuple(map(self._sources.__getitem__, symbols)))
        )


def _item(x: torch.Tensor) -> Any:
    return (x.long() if x.dtype is torch.bool else x).item()
