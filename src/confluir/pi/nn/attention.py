"""Multi-head attention."""

from typing import Any

from confluir.pi.core.errors import require
from confluir.pi.core.tensor import Tensor
from confluir.pi.nn import functional as F
from confluir.pi.nn import init
from confluir.pi.nn.layer import new_parameter
from confluir.pi.nn.linear import Linear
from confluir.pi.nn.module import Module


class MultiheadAttention(Module):
    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        require(
            0 < num_heads <= embed_dim and embed_dim % num_heads == 0, f"{num_heads} heads do not divide {embed_dim}"
        )
        self.embed_dim, self.kdim, self.vdim = embed_dim, kdim or embed_dim, vdim or embed_dim
        self.num_heads, self.head_dim, self.dropout = num_heads, embed_dim // num_heads, dropout
        self.batch_first, self.add_zero_attn = batch_first, add_zero_attn
        self._qkv_same_embed_dim = is_packed = self.kdim == self.vdim == embed_dim
        for name, shape, wanted in [
            ("in_proj_weight", [3 * embed_dim, embed_dim], is_packed),
            ("q_proj_weight", [embed_dim, embed_dim], not is_packed),
            ("k_proj_weight", [embed_dim, self.kdim], not is_packed),
            ("v_proj_weight", [embed_dim, self.vdim], not is_packed),
            ("in_proj_bias", [3 * embed_dim], bias),
            ("bias_k", [1, 1, embed_dim], add_bias_kv),
            ("bias_v", [1, 1, embed_dim], add_bias_kv),
        ]:
            self.register_parameter(name, new_parameter(shape, device, dtype, wanted=wanted))
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        for parameter in self.parameters(recurse=False):
            {1: init.zeros_, 2: init.xavier_uniform_, 3: init.xavier_normal_}[parameter.ndim](parameter)
        if self.out_proj.bias is not None:
            init.zeros_(self.out_proj.bias)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        return F.multi_head_attention_forward(
            *(query, key, value, self.embed_dim, self.num_heads, self.in_proj_weight, self.in_proj_bias),
            *(self.bias_k, self.bias_v, self.add_zero_attn, self.dropout, self.out_proj.weight, self.out_proj.bias),
            *(self.training, key_padding_mask, need_weights, attn_mask),
            *(not self._qkv_same_embed_dim, self.q_proj_weight, self.k_proj_weight, self.v_proj_weight),
            average_attn_weights=average_attn_weights,
            is_causal=is_causal,
            batch_first=self.batch_first,
        )
