"""Linear layers and embeddings."""

import math
from typing import Any, Self

from confluir.pi.core.arguments import require_rank, require_shape
from confluir.pi.core.errors import require
from confluir.pi.core.tensor import Tensor
from confluir.pi.nn import functional as F
from confluir.pi.nn import init
from confluir.pi.nn.layer import Unary, new_parameter, shown
from confluir.pi.nn.module import Module
from confluir.pi.nn.parameter import Parameter


def reset_uniformly(fan_in: int, *parameters: Tensor | None) -> None:
    bound = 1 / math.sqrt(fan_in) if fan_in else 0
    for parameter in parameters:
        if parameter is not None:
            init.uniform_(parameter, -bound, bound)


class Identity(Module):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, input: Any) -> Any:
        return input


class Flatten(Unary, function=lambda x, start_dim, end_dim: x.flatten(start_dim, end_dim)):
    start_dim: int = 1
    end_dim: int = -1


class Unflatten(Unary, function=lambda x, dim, unflattened_size: x.unflatten(dim, unflattened_size)):
    dim: int
    unflattened_size: Any


class Linear(Module):
    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.weight = new_parameter([out_features, in_features], device, dtype)
        self.register_parameter("bias", new_parameter([out_features], device, dtype, wanted=bias))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_uniformly(self.weight.shape[1], self.weight, self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{shown(self, 'in_features', 'out_features')}, bias={self.bias is not None}"


class Bilinear(Module):
    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.in1_features, self.in2_features, self.out_features = in1_features, in2_features, out_features
        self.weight = new_parameter([out_features, in1_features, in2_features], device, dtype)
        self.register_parameter("bias", new_parameter([out_features], device, dtype, wanted=bias))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_uniformly(self.in1_features, self.weight, self.bias)

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return F.bilinear(input1, input2, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{shown(self, 'in1_features', 'in2_features', 'out_features')}, bias={self.bias is not None}"


class _Table(Module):
    def _set_up(self, rows: int, width: int, padding_idx: int | None, weight: Any, device: Any, dtype: Any) -> None:
        require(
            padding_idx is None or -rows <= padding_idx < rows, f"padding_idx {padding_idx} is not within {rows} rows"
        )
        self.num_embeddings, self.embedding_dim = rows, width
        self.padding_idx = None if padding_idx is None else padding_idx % rows
        if weight is None:
            self.weight = new_parameter([rows, width], device, dtype)
            self.reset_parameters()
        else:
            require_shape(weight, [rows, width], "the weight")
            self.weight = Parameter(weight)

    def reset_parameters(self) -> None:
        init.normal_(self.weight)
        if self.padding_idx is not None:
            init.zeros_(self.weight[self.padding_idx])

    @classmethod
    def from_pretrained(cls, embeddings: Tensor, freeze: bool = True, *settings: Any, **named: Any) -> Self:
        require_rank(embeddings, [2], "embeddings")
        table: Any = cls
        return table(*embeddings.shape, *settings, _weight=embeddings, **named).requires_grad_(not freeze)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"


class Embedding(_Table):
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        self._set_up(num_embeddings, embedding_dim, padding_idx, _weight, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return F.embedding(input, self.weight, self.padding_idx, self.max_norm, self.norm_type)


class EmbeddingBag(_Table):
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        self.mode, self.include_last_offset = mode, include_last_offset
        self._set_up(num_embeddings, embedding_dim, padding_idx, _weight, device, dtype)

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        settings = self.max_norm, self.norm_type, False, self.mode, False
        return F.embedding_bag(
            input, self.weight, offsets, *settings, per_sample_weights, self.include_last_offset, self.padding_idx
        )
