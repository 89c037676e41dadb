"""Bound what latent attention expands at a time, when a prompt goes on from a long context.

vLLM expands 65,536 tokens into keys and values for every head, which takes GiBs. No setting lowers that.
"""

from typing import Any

from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadataBuilder

from strata_patches.replace import replace

BYTES_PER_HEAD = 2048  # of a token: its key and value, the key joined to its rotated part, and the value padded


def apply(most_bytes: int) -> None:
    @replace(MLACommonMetadataBuilder, "determine_chunked_prefill_workspace_size", expects=("vllm_config",))
    def num_tokens(stock: Any, vllm_config: Any) -> int:
        block, num_heads = (
            vllm_config.cache_config.block_size,
            vllm_config.model_config.hf_text_config.num_attention_heads,
        )
        num_blocks = max(most_bytes // (BYTES_PER_HEAD * num_heads * block), vllm_config.scheduler_config.max_num_seqs)
        return min(stock(vllm_config), num_blocks * block)
