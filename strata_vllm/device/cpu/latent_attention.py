"""Latent attention in plain torch. vLLM is told that every token decodes, so no key or value is ever expanded."""

from types import SimpleNamespace
from typing import Any

import torch
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLABackend, CPUMLAImpl

from strata_vllm.device.cpu.attention import TorchAttentionBuilder, each_request


class LatentAttentionBuilder(TorchAttentionBuilder):
    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Any:
        step, count = common_attn_metadata, common_attn_metadata.num_actual_tokens
        return SimpleNamespace(
            decode=step, num_actual_tokens=count, num_decode_tokens=count, num_decodes=step.num_reqs, num_prefills=0
        )


class LatentAttention(CPUMLAImpl):
    def forward_mqa(self, q: Any, cache: torch.Tensor, attn_metadata: Any, layer: Any) -> tuple[torch.Tensor, None]:
        """The cache is [blocks, tokens in a block, latent and then rotated values]."""
        queries = torch.cat(q, dim=-1) if isinstance(q, tuple) else q
        out = queries.new_zeros(*queries.shape[:2], self.kv_lora_rank)
        for tokens, blocks, length in each_request(attn_metadata.decode, cache.shape[1]):
            context, positions = cache[blocks].flatten(0, 1)[:length].float(), torch.arange(length)
            is_later = positions > positions[tokens.start - tokens.stop :, None, None]
            scores = (queries[tokens].float() @ context.T * self.scale).masked_fill(is_later, -torch.inf)
            out[tokens] = scores.softmax(-1) @ context[:, : self.kv_lora_rank]
        return out, None

    def do_kv_cache_update(
        self, latents: torch.Tensor, rotated: torch.Tensor, cache: torch.Tensor, slot_mapping: torch.Tensor, *_: Any
    ) -> None:
        if cache.numel():
            (tokens,) = (slot_mapping >= 0).nonzero(as_tuple=True)
            slots, entries = slot_mapping[tokens], torch.cat([latents, rotated.squeeze(1)], dim=-1)
            cache[slots // cache.shape[1], slots % cache.shape[1]] = entries[tokens].to(cache.dtype)


class LatentAttentionBackend(CPUMLABackend):
    @staticmethod
    def get_impl_cls() -> type[LatentAttention]:
        return LatentAttention

    @staticmethod
    def get_builder_cls() -> type[LatentAttentionBuilder]:
        return LatentAttentionBuilder
