"""Traces a stack of recurrent layers as one op. torch would run every step, which makes the length static."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_KINDS = {getattr(torch, kind): kind for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")}
_SCHEMA = (
    "(str kind, Tensor input, Tensor[] states, Tensor[] weights, bool has_biases, int layers, float dropout,"
    " bool train, bool bidirectional, bool batch_first) -> Tensor[]"
)


@torch.library.custom_op("confluir::recurrent_layers", mutates_args=(), schema=_SCHEMA)
def _recurrent_layers(kind: str, x: Any, states: list[Any], *settings: Any) -> list[Any]:
    results = getattr(torch, kind)(x, states if kind == "lstm" else states[0], *settings)
    return [result.contiguous() for result in results]


@_recurrent_layers.register_fake
def _result_shapes(kind: str, x: Any, states: list[Any], *settings: Any) -> list[Any]:
    *_, bidirectional, _ = settings
    output = x.new_empty(*x.shape[:2], states[0].shape[-1] * (1 + bidirectional))
    return [output, *(state.new_empty(state.shape) for state in states)]


class KeepRecurrencesWhole(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The other overload, for packed sequences, has the weights in fourth place.
        if function not in _KINDS or kwargs or not isinstance(args[3], bool):
            return function(*args, **(kwargs or {}))
        kind, (x, states, weights, *settings) = _KINDS[function], args
        return tuple(_recurrent_layers(kind, x, list(states) if kind == "lstm" else [states], list(weights), *settings))
