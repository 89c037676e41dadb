"""Attention over a short window and over pools of all the tokens before. The names are the checkpoint's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import VllmConfig
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding.common import yarn_find_correction_range, yarn_linear_ramp_mask
from vllm.model_executor.models.utils import extract_layer_index

from strata_kernels.pooled.attention import Window, attend
from strata_kernels.pooled.layout import Parts, Rows
from strata_kernels.pooled.pages import with_history
from strata_kernels.pooled.picking import pick
from strata_kernels.pooled.pooling import Finish, pool
from strata_kernels.pooled.rotation import rotate
from strata_vllm.formats.hf_config import Config
from strata_vllm.models.modules.linears import Linears
from strata_vllm.models.modules.pool_cache import PoolCache


class _Compressor(nn.Module):
    def __init__(self, config: Any, linear: Linears, rows: Rows, num_runs: int) -> None:
        super().__init__()
        width = num_runs * rows.width
        self.fused_wkv_wgate = linear("fused_wkv_wgate", config.hidden_size, width, width)
        self.ape = nn.Parameter(torch.empty(rows.ratio, width, dtype=torch.float32))
        self.norm = RMSNorm(rows.width, config.rms_norm_eps)


class _Indexer(nn.Module):
    def __init__(self, config: Any, linear: Linears, keys: Rows) -> None:
        super().__init__()
        self.wq_b = linear("wq_b", config.q_lora_rank, config.index_n_heads * keys.width)
        self.weights_proj = linear("weights_proj", config.hidden_size, config.index_n_heads)
        self.compressor = _Compressor(config, linear.child("compressor"), keys, num_runs=2)


class CompressedAttention(nn.Module):
    def __init__(
        self, parts_of: Callable[[Config, int], Parts], vllm_config: VllmConfig, prefix: str, **unused: Any
    ) -> None:
        super().__init__()
        config = self.config = vllm_config.model_config.hf_config
        parts: Any = parts_of(config.to_dict(), extract_layer_index(prefix))
        linear, wide = Linears(vllm_config.quant_config, prefix), config.num_attention_heads * config.head_dim
        self.fused_wqa_wkv = linear("fused_wqa_wkv", config.hidden_size, config.q_lora_rank, config.head_dim)
        self.q_norm = RMSNorm(config.q_lora_rank, config.rms_norm_eps)
        self.kv_norm = RMSNorm(config.head_dim, config.rms_norm_eps)
        self.wq_b = linear("wq_b", config.q_lora_rank, wide)
        self.attn_sink = nn.Parameter(torch.empty(config.num_attention_heads, dtype=torch.float32))
        # One for each group of heads. vLLM has one matrix, which could not stay packed.
        groups = range(config.o_groups)
        self.wo_a = nn.ModuleList(linear(f"wo_a.{each}", wide // len(groups), config.o_lora_rank) for each in groups)
        self.wo_b = linear("wo_b", len(groups) * config.o_lora_rank, config.hidden_size)
        self.indexer = _Indexer(config, linear.child("indexer"), parts["keys"]) if "keys" in parts else None
        self.compressor = None
        if "pools" in parts:
            self.compressor = _Compressor(config, linear.child("compressor"), parts["pools"], 2 if self.indexer else 1)
        rope = config.rope_parameters["compress" if self.compressor else "main"]
        self.register_buffer("frequencies", _frequencies(rope, config.qk_rope_head_dim), persistent=False)
        self.cache = PoolCache(vllm_config, parts, f"{prefix}.cache")

    def forward(self, positions: torch.Tensor, x: torch.Tensor, unused: None) -> torch.Tensor:
        config = self.config
        query_latent, own = self.fused_wqa_wkv(x).split([config.q_lora_rank, config.head_dim], dim=1)
        query_latent, own = self.q_norm(query_latent.contiguous()), self.kv_norm(own.contiguous())
        queries = self.wq_b(query_latent).view(len(x), -1, config.head_dim)
        rotate(queries, positions, self.frequencies, eps=config.rms_norm_eps)
        rotate(own[:, None], positions, self.frequencies)
        more = [self.compressor.fused_wkv_wgate(x)] if self.compressor else []
        if self.indexer:
            members = torch.cat([*more, self.indexer.compressor.fused_wkv_wgate(x)], dim=1)
            more = [members, self.indexer.wq_b(query_latent).view(len(x), config.index_n_heads, -1)]
            rotate(more[1], positions, self.frequencies)
            more.append(self.indexer.weights_proj(x))
        self._attend(queries, own, *more)
        rotate(queries, positions, self.frequencies, sign=-1)  # the values were rotated too, being the keys
        by_group = queries.view(len(x), len(self.wo_a), -1).unbind(1)
        return self.wo_b(torch.cat([layer(group) for layer, group in zip(self.wo_a, by_group, strict=True)], dim=1))

    @eager_break_during_capture
    def _attend(self, *inputs: torch.Tensor) -> None:
        if not (step := self.cache.step()):
            return
        queries, own, *more = (each[: len(step.places)] for each in inputs)
        cache, parts, picks = self.cache.kv_cache, self.cache.parts, None
        if self.compressor:
            ring = parts["members"]
            recent = with_history(step, cache, ring, more[0])
            pool(step, cache, parts["pools"], ring, recent, self.compressor.ape, 0, self._finish(self.compressor))
        if self.compressor and self.indexer:
            keys, first_column = self.indexer.compressor, 2 * self.compressor.ape.shape[1]
            pool(step, cache, parts["keys"], ring, recent, keys.ape, first_column, self._finish(keys))
            picks = pick(step, cache, parts["keys"], more[1], more[2], self.config.index_topk)
        window = Window(parts["window"], with_history(step, cache, parts["window"], own), self.attn_sink)
        attend(step, cache, parts.get("pools"), queries, self.config.head_dim**-0.5, picks, window=window)

    def _finish(self, compressor: _Compressor) -> Finish:
        return Finish(compressor.norm.weight, self.config.rms_norm_eps, self.frequencies)


def _frequencies(rope: dict[str, Any], size: int) -> torch.Tensor:
    """YaRN slows the slow ones down, and in these models it scales nothing."""
    base = rope["rope_theta"]
    frequencies = 1.0 / base ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
    if rope["rope_type"] != "yarn":
        return frequencies
    turns = rope.get("beta_fast") or 32, rope.get("beta_slow") or 1
    ends = yarn_find_correction_range(*turns, size, base, rope["original_max_position_embeddings"])
    return torch.lerp(frequencies, frequencies / rope["factor"], yarn_linear_ramp_mask(*ends, size // 2, torch.float32))
