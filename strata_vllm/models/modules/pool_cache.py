"""A layer's pages of pools and rings, as vLLM's KV cache knows them: plain rows of full attention."""

from dataclasses import replace
from typing import Any

import torch
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig

from strata_kernels.pooled.layout import LEAST_BLOCK, SLACK, USUAL_BLOCK, Parts, lay_out
from strata_kernels.pooled.pages import Step, locate


class StepBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        limits, graphs = vllm_config.scheduler_config, vllm_config.compilation_config.cudagraph_capture_sizes or ()
        self._most_requests = max([limits.max_num_seqs, *graphs])
        self._places = torch.zeros(max([limits.max_num_batched_tokens, *graphs]), 3, dtype=torch.int32, device=device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Step:
        """Graphs keep the addresses of its tensors, which are the same at every step."""
        batch = common_attn_metadata
        places, firsts = self._places[: batch.num_actual_tokens], batch.query_start_loc[: batch.num_reqs + 1]
        locate(places, firsts, batch.seq_lens, batch.slot_mapping, self._most_requests)
        sizes = self.kv_cache_spec.block_size, batch.max_query_len, batch.max_seq_len
        return Step(places, firsts, batch.block_table_tensor, *map(int, sizes))


class PoolBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "STRATA_POOLS"

    @staticmethod
    def get_impl_cls() -> Any:
        raise NotImplementedError("each layer launches its own kernels")

    @staticmethod
    def get_builder_cls() -> type[StepBuilder]:
        return StepBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(LEAST_BLOCK)]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return USUAL_BLOCK


class HybridPoolBackend(PoolBackend):
    """Beside recurrent layers. vLLM lengthens a block until it is as large as a state, by the size of a token."""

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return LEAST_BLOCK

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        """vLLM asks for a token's size with a block of one."""
        if spec.block_size > 1:
            return spec
        config = get_current_vllm_config()
        layers = config.compilation_config.static_forward_context.values()
        own = next(layer for layer in layers if isinstance(layer, PoolCache)).spec(config)
        return replace(own, block_size=1)


class PoolCache(torch.nn.Module, AttentionLayerBase):
    def __init__(self, config: VllmConfig, parts: Parts, prefix: str) -> None:
        super().__init__()
        self.kv_cache, self.parts = torch.empty(0), dict[str, Any](parts)
        self._prefix, self._is_hybrid = prefix, config.model_config.is_hybrid
        self._slack = SLACK + 2 * config.num_speculative_tokens  # a step may begin before the last one is judged
        config.compilation_config.static_forward_context[prefix] = self

    def step(self) -> Step | None:
        """None while vLLM runs the model without a cache."""
        steps = get_forward_context().attn_metadata
        return steps.get(self._prefix) if steps else None

    def spec(self, config: VllmConfig) -> AttentionSpec:
        block_size = config.cache_config.block_size
        _, width = lay_out(self.parts, LEAST_BLOCK if self._is_hybrid else block_size, self._slack)
        dtype = config.model_config.dtype
        return AttentionSpec(block_size=block_size, num_kv_heads=1, head_size=width, head_size_v=0, dtype=dtype)

    def get_attn_backend(self) -> type[PoolBackend]:
        return HybridPoolBackend if self._is_hybrid else PoolBackend

    def get_kv_cache_config(self, vllm_config: VllmConfig) -> KVCacheLayerConfig:
        return FullAttentionManager.layer_config(self.spec(vllm_config))

    def bind_kv_cache(self, kv_cache: torch.Tensor) -> None:
        """It is [blocks, 1, tokens, values]."""
        self.kv_cache, (self.parts, _) = kv_cache, lay_out(self.parts, kv_cache.shape[2], self._slack)
