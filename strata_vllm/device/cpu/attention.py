"""Paged causal attention in plain torch. The cache is [blocks, KV heads, tokens in a block, key and value]."""

from collections.abc import Iterator
from dataclasses import fields
from typing import Any

import torch
from torch.nn import functional
from vllm.v1.attention.backend import AttentionMetadataBuilder, CommonAttentionMetadata, MultipleOf
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, CPUAttentionBackendImpl

_EIGHT_BITS = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def to_cache(values: torch.Tensor, kv_cache_dtype: str) -> torch.Tensor:
    """vLLM keeps 8-bit floats as bytes, and saturates them. Only quantized checkpoints bring a scale."""
    if dtype := _EIGHT_BITS.get(kv_cache_dtype):
        return values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype).view(torch.uint8)
    return values


def each_request(step: CommonAttentionMetadata, block_size: int) -> Iterator[tuple[slice, torch.Tensor, int]]:
    """Its tokens in the step, its blocks, and its length."""
    bounds = step.query_start_loc.tolist()
    for request, length in enumerate(step.seq_lens[: step.num_reqs].tolist()):
        tokens = slice(*bounds[request : request + 2])
        if length and tokens.stop > tokens.start:
            yield tokens, step.block_table_tensor[request, : -(-length // block_size)].long(), length


class _Step(CommonAttentionMetadata):
    """Chunked attention adds an attribute, for which vLLM's own class has no slot."""


class TorchAttentionBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:  # abstract in vLLM
        super().__init__(*args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Any:
        return _Step(**{each.name: getattr(common_attn_metadata, each.name) for each in fields(_Step) if each.init})


class TorchAttention(CPUAttentionBackendImpl):
    def do_kv_cache_update(
        self, layer: Any, key: torch.Tensor, value: torch.Tensor, kv_cache: torch.Tensor, slot_mapping: torch.Tensor
    ) -> None:
        (tokens,) = (slot_mapping >= 0).nonzero(as_tuple=True)
        slots, block_size = slot_mapping[tokens], kv_cache.shape[2]
        entries = to_cache(torch.cat([key[tokens], value[tokens]], dim=-1), self.kv_cache_dtype)
        kv_cache[slots // block_size, :, slots % block_size] = entries

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: CommonAttentionMetadata | None,
        output: torch.Tensor,
        **scales: Any,
    ) -> torch.Tensor:
        output.zero_()
        if attn_metadata is None:
            return output
        for tokens, blocks, length in each_request(attn_metadata, kv_cache.shape[2]):
            context = kv_cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length]
            context = context.view(_EIGHT_BITS.get(self.kv_cache_dtype, context.dtype)).float()
            output[tokens] = self._attend(query[tokens], context[..., : self.head_size], context[..., self.head_size :])
        return output

    def _attend(self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """The queries, [tokens, heads, size], are the last positions of the context, [KV heads, length, size]."""
        positions = torch.arange(keys.shape[1])
        distance = positions[-len(query) :, None] - positions
        visible = (distance >= 0) & (distance < (self.sliding_window if self.sliding_window > 0 else len(positions)))
        queries = query.transpose(0, 1).float()
        if self.sinks is None and not self.logits_soft_cap:
            attended = functional.scaled_dot_product_attention(
                queries[None], keys[None], values[None], visible, scale=self.scale, enable_gqa=True
            )
            return attended[0].transpose(0, 1)
        scores = queries.unflatten(0, (len(keys), -1)) @ keys[:, None].mT * self.scale
        if cap := self.logits_soft_cap:
            scores = cap * (scores / cap).tanh()
        scores = scores.masked_fill(~visible, -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if self.sinks is not None:  # each is a score that no value goes with
            total = total.logaddexp(self.sinks.float().view(len(keys), -1, 1, 1))
        return ((scores - total).exp() @ values[:, None]).flatten(0, 1).transpose(0, 1)


class TorchAttentionBackend(CPUAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[TorchAttention]:
        return TorchAttention

    @staticmethod
    def get_builder_cls() -> type[TorchAttentionBuilder]:
        return TorchAttentionBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(16)]

    @classmethod
    def supports_kv_cache_dtype(cls, kv_cache_dtype: Any) -> bool:
        """vLLM's own kernels would need AVX-512 for 8 bits."""
        return kv_cache_dtype in _EIGHT_BITS or super().supports_kv_cache_dtype(kv_cache_dtype)
