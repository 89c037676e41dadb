"""Attention with sinks, normed heads, and by layer a window or no positions, on whichever back end the card has."""

from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import QKVParallelLinear
from vllm.model_executor.layers.rotary_embedding import get_rope

from strata_vllm.models.modules.linears import Linears


class SinkAttention(nn.Module):
    def __init__(self, config: Any, layer: int, cache_config: Any, quant_config: Any, prefix: str) -> None:
        super().__init__()
        heads, kv_heads, size = config.num_attention_heads, config.num_key_value_heads, config.head_dim
        self._widths, self._size = [heads * size, kv_heads * size, kv_heads * size], size
        self.qkv_proj = QKVParallelLinear(
            config.hidden_size, size, heads, kv_heads, bias=config.attention_bias, quant_config=quant_config,
            prefix=f"{prefix}.qkv_proj", return_bias=False,
        )  # fmt: skip
        self.o_proj = Linears(quant_config, prefix)("o_proj", heads * size, config.hidden_size)
        self.q_norm, self.k_norm = RMSNorm(size, config.rms_norm_eps), RMSNorm(size, config.rms_norm_eps)
        is_sliding, self.rotary_emb = config.layer_types[layer] == "sliding_attention", None
        if is_sliding:
            self.rotary_emb = get_rope(size, config.max_position_embeddings, rope_parameters=config.rope_parameters)
        self.softmax_offset = nn.Parameter(torch.empty(heads, dtype=torch.float32), requires_grad=False)
        self.attn = Attention(
            heads, size, size**-0.5, kv_heads, cache_config=cache_config, quant_config=quant_config,
            per_layer_sliding_window=config.sliding_window if is_sliding else None, prefix=f"{prefix}.attn",
            sinks=self.softmax_offset,
        )  # fmt: skip

    def forward(self, positions: torch.Tensor, hidden_states: torch.Tensor) -> torch.Tensor:
        queries, keys, values = self.qkv_proj(hidden_states).split(self._widths, dim=-1)
        queries = self.q_norm(queries.unflatten(1, (-1, self._size))).flatten(1)
        keys = self.k_norm(keys.unflatten(1, (-1, self._size))).flatten(1)
        if self.rotary_emb:
            queries, keys = self.rotary_emb(positions, queries, keys)
        return self.o_proj(self.attn(queries, keys, values))


def silu_and_mul(x: torch.Tensor) -> torch.Tensor:
    gate, up = x.chunk(2, dim=-1)
    return nn.functional.silu(gate) * up
