"""Latent attention with no positions, over the pools of tokens that an index picks. The names are the checkpoint's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import VllmConfig
from vllm.model_executor.layers.layernorm import RMSNorm

from strata_kernels.pooled import pages
from strata_kernels.pooled.attention import attend
from strata_kernels.pooled.layout import Parts
from strata_kernels.pooled.picking import pick
from strata_kernels.pooled.pooling import pool
from strata_vllm.formats.hf_config import Config
from strata_vllm.models.modules.linears import Linears
from strata_vllm.models.modules.pool_cache import PoolCache

KEY_NORM_EPS = 1e-6


class _Indexer(nn.Module):
    def __init__(self, config: Any, linear: Linears) -> None:
        super().__init__()
        hidden, size = config.hidden_size, config.index_head_dim
        self.wq_b = linear("wq_b", config.q_lora_rank, config.index_n_heads * size)
        self.wk, self.k_norm = linear("wk", hidden, size), nn.LayerNorm(size, KEY_NORM_EPS)
        self.weights_proj = linear("weights_proj", hidden, config.index_n_heads)
        self.index_kpool_compress_gate = nn.Parameter(torch.empty(size, hidden))
        self.index_kpool_compress_ape = nn.Parameter(torch.empty(config.index_kpool, size, dtype=torch.float32))

    def forward(self, x: torch.Tensor, query_latent: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Each token's key and gate, its queries, and their weights."""
        member = torch.cat([self.k_norm(self.wk(x)), functional.linear(x, self.index_kpool_compress_gate)], dim=1)
        return member, self.wq_b(query_latent), self.weights_proj(x)


class LatentAttention(nn.Module):
    def __init__(
        self, parts_of: Callable[[Config], Parts], vllm_config: VllmConfig, config: Any, prefix: str, **unused: Any
    ) -> None:
        super().__init__()
        self.config, linear = config, Linears(vllm_config.quant_config, prefix)
        hidden, heads, rank = config.hidden_size, config.num_attention_heads, config.kv_lora_rank
        self.fused_qkv_a_proj = linear("fused_qkv_a_proj", hidden, config.q_lora_rank, rank)
        self.q_a_layernorm = RMSNorm(config.q_lora_rank, config.rms_norm_eps)
        self.kv_a_layernorm = RMSNorm(rank, config.rms_norm_eps)
        self.q_b_proj = linear("q_b_proj", config.q_lora_rank, heads * config.qk_nope_head_dim)
        # Its halves are applied head by head, to the queries and to the results, so it is held as floats.
        self.kv_b_proj = Linears(None, prefix)("kv_b_proj", rank, heads * (config.qk_nope_head_dim + config.v_head_dim))
        self.o_proj = linear("o_proj", heads * config.v_head_dim, hidden)
        self.indexer = _Indexer(config, linear.child("indexer"))
        self.cache = PoolCache(vllm_config, parts_of(config.to_dict()), f"{prefix}.cache")

    def forward(self, hidden_states: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        config, x = self.config, hidden_states
        query_latent, latent = self.fused_qkv_a_proj(x).split([config.q_lora_rank, config.kv_lora_rank], dim=1)
        query_latent, latent = self.q_a_layernorm(query_latent.contiguous()), self.kv_a_layernorm(latent.contiguous())
        by_head = self.kv_b_proj.weight.view(config.num_attention_heads, -1, config.kv_lora_rank)
        to_keys, to_values = by_head.split([config.qk_nope_head_dim, config.v_head_dim], dim=1)
        queries = _by_head(self.q_b_proj(query_latent).view(len(x), len(by_head), -1), to_keys)
        self._attend(queries, latent, *self.indexer(x, query_latent))
        return self.o_proj(_by_head(queries, to_values.mT).flatten(1))

    @eager_break_during_capture
    def _attend(self, *inputs: torch.Tensor) -> None:
        if not (step := self.cache.step()):
            return
        queries, latent, members, index_queries, weights = (each[: len(step.places)] for each in inputs)
        config, cache, parts = self.config, self.cache.kv_cache, self.cache.parts
        pages.put(step, cache, parts["latents"], latent)
        recent = pages.with_history(step, cache, parts["members"], members)
        pool(step, cache, parts["keys"], parts["members"], recent, self.indexer.index_kpool_compress_ape)
        picks = pick(step, cache, parts["keys"], index_queries, weights, config.index_topk // config.index_kpool)
        attend(step, cache, parts["latents"], queries, config.qk_nope_head_dim**-0.5, picks, config.index_kpool)


def _by_head(x: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
    """[tokens, heads, inputs] times [heads, inputs, outputs]."""
    out = x.new_empty(len(x), len(matrices), matrices.shape[2])
    torch.bmm(x.transpose(0, 1), matrices, out=out.transpose(0, 1))
    return out
