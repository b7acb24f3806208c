"""RNN, GRU and LSTM, as stacks of layers and as single cells."""

from collections.abc import Sequence
from typing import Any

from confluir.ir.tensor import TensorType
from confluir.pi.core.arguments import require_rank, require_shape
from confluir.pi.core.errors import require, require_one_of
from confluir.pi.core.execution import apply
from confluir.pi.core.sizes import demand_equal
from confluir.pi.core.symbolic import demand, unwrap
from confluir.pi.core.tensor import Tensor
from confluir.pi.nn.layer import new_parameter, shown
from confluir.pi.nn.linear import reset_uniformly
from confluir.pi.nn.module import Module

_GATES = {"LSTM": 4, "GRU": 3, "RNN_TANH": 1, "RNN_RELU": 1}


def _mode_of(nonlinearity: str) -> str:
    require_one_of("nonlinearity", nonlinearity, ["tanh", "relu"])
    return f"RNN_{nonlinearity.upper()}"


class _Recurrent(Module):
    mode: str
    input_size: int
    hidden_size: int
    bias: bool

    def reset_parameters(self) -> None:
        reset_uniformly(self.hidden_size, *self.parameters())

    def _add_weights(self, suffix: str, inputs: int, projected: int, device: Any, dtype: Any) -> list[str]:
        rows = _GATES[self.mode] * self.hidden_size
        shapes = {"weight_ih": [rows, inputs], "weight_hh": [rows, projected or self.hidden_size]}
        shapes |= {"bias_ih": [rows], "bias_hh": [rows]} if self.bias else {}
        shapes |= {"weight_hr": [projected, self.hidden_size]} if projected else {}
        for name, shape in shapes.items():
            self.register_parameter(name + suffix, new_parameter(shape, device, dtype))
        return [name + suffix for name in shapes]

    def _initial(self, x: Tensor, hx: Any, leading: Sequence[Any], projected: int = 0) -> list[Tensor]:
        widths = [projected or self.hidden_size, self.hidden_size][: 1 + (self.mode == "LSTM")]
        if hx is None:
            return [x.new_zeros([*leading, width]) for width in widths]
        states = list(hx) if isinstance(hx, tuple | list) else [hx]
        require(len(states) == len(widths), f"expected {len(widths)} tensors as the hidden state, got {len(states)}")
        for state, width in zip(states, widths, strict=True):
            require_shape(state, [*leading, width], "the hidden state")
        return states

    def _run(self, x: Tensor, states: list[Tensor], names: list[str], *settings: Any) -> list[Tensor]:
        """`settings` are the op's: layers, dropout, training, bidirectional and batch_first."""
        demand_equal(x.shape[-1], self.input_size, "the last size of the input")
        demand(unwrap(x.shape[settings[-1]] - 1), "a sequence of at least one step")
        output = TensorType((*x._type.shape[:2], states[0].shape[-1] * (1 + settings[-2])), x.dtype)
        operands = x, states if self.mode == "LSTM" else states[0], [getattr(self, name) for name in names], self.bias
        return list(
            apply(f"{self.mode.lower()}.input", *operands, *settings, types=[output, *(s._type for s in states)])
        )


class RNNBase(_Recurrent):
    def __init__(
        self,
        mode: str,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        require_one_of("mode", mode, _GATES)
        require(hidden_size > 0 and num_layers > 0, "hidden_size and num_layers must be positive")
        require(0 <= dropout <= 1, f"dropout must lie between 0 and 1, got {dropout}")
        require(
            proj_size == 0 or (mode == "LSTM" and 0 < proj_size < hidden_size),
            "only an LSTM projects, to a smaller size",
        )
        self.mode, self.input_size, self.hidden_size, self.num_layers = mode, input_size, hidden_size, num_layers
        self.bias, self.batch_first, self.dropout = bool(bias), bool(batch_first), float(dropout)
        self.bidirectional, self.proj_size = bool(bidirectional), proj_size
        suffixes = ["", "_reverse"][: 1 + self.bidirectional]
        self._flat_weights_names: list[str] = []
        for layer in range(num_layers):
            inputs = (proj_size or hidden_size) * len(suffixes) if layer else input_size
            for suffix in suffixes:
                self._flat_weights_names += self._add_weights(f"_l{layer}{suffix}", inputs, proj_size, device, dtype)
        self.reset_parameters()

    def flatten_parameters(self) -> None:
        """Changes nothing: the compiler lays the weights out."""

    def forward(self, input: Tensor, hx: Any = None) -> tuple[Tensor, Any]:
        require_rank(input, [2, 3], type(self).__name__)
        is_batched, batch_dim = input.ndim == 3, int(not self.batch_first)
        leading = [self.num_layers * (1 + self.bidirectional), *[input.shape[batch_dim]] * is_batched]
        states = self._initial(input, hx, leading, self.proj_size)
        if not is_batched:
            input, states = input.unsqueeze(batch_dim), [state.unsqueeze(1) for state in states]
        settings = self.num_layers, self.dropout, self.training, self.bidirectional, self.batch_first
        output, *states = self._run(input, states, self._flat_weights_names, *settings)
        if not is_batched:
            output, states = output.squeeze(batch_dim), [state.squeeze(1) for state in states]
        return output, tuple(states) if self.mode == "LSTM" else states[0]

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}, {shown(self, 'num_layers', 'batch_first', 'bidirectional')}"


class RNN(RNNBase):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(_mode_of(nonlinearity), input_size, hidden_size, num_layers, *args, **kwargs)
        self.nonlinearity = nonlinearity


class GRU(RNNBase):
    def __init__(self, input_size: int, hidden_size: int, *args: Any, **kwargs: Any) -> None:
        super().__init__("GRU", input_size, hidden_size, *args, **kwargs)


class LSTM(RNNBase):
    def __init__(self, input_size: int, hidden_size: int, *args: Any, **kwargs: Any) -> None:
        super().__init__("LSTM", input_size, hidden_size, *args, **kwargs)


class _Cell(_Recurrent):
    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__()
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bool(bias)
        self._names = self._add_weights("", input_size, 0, device, dtype)
        self.reset_parameters()

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        require_rank(input, [1, 2], type(self).__name__)
        states = self._initial(input, hx, input.shape[:-1])
        x, *stacked = (part.reshape([1, input.shape[:-1].numel(), part.shape[-1]]) for part in (input, *states))
        _, *finals = self._run(x, stacked, self._names, 1, 0.0, False, False, False)
        results = tuple(final.view(state.shape) for final, state in zip(finals, states, strict=True))
        return results if self.mode == "LSTM" else results[0]

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}"


class RNNCell(_Cell):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        self.mode, self.nonlinearity = _mode_of(nonlinearity), nonlinearity
        super().__init__(input_size, hidden_size, bias, device, dtype)


class GRUCell(_Cell):
    mode = "GRU"


class LSTMCell(_Cell):
    mode = "LSTM"
