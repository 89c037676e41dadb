"""Prompts of latent attention, in Triton.

vLLM's FlashAttention is quicker, but has code only for RTX 30 and 40 cards. For RTX 50 it needs a driver for CUDA 13.2.
"""

from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum, register_mla_prefill_backend

from strata_kernels.kv.expanded import Requests, attend_expanded
from strata_patches import latent_workspace
from strata_placement.estimates import CONTEXT_BYTES


class LatentPrompts(MLAPrefillBackend):
    @staticmethod
    def get_name() -> str:
        return "STRATA"

    def run_prefill_new_tokens(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, return_softmax_lse: bool, **_: Any
    ) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        step = self._prefill_metadata
        requests = Requests(step.query_start_loc, step.query_start_loc, step.max_query_len)
        results = attend_expanded(q, k, v, requests, self.scale, is_causal=True)
        return results if return_softmax_lse else results[0]

    def run_prefill_context_chunk(
        self, chunk: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        requests = Requests(chunk.query_start_loc, chunk.cu_seq_lens, chunk.max_query_len)
        return attend_expanded(q, k, v, requests, self.scale, is_causal=False)


def prepare_latent_attention(config: VllmConfig) -> None:
    """Before the model is built. A back end that the user has chosen stands."""
    latent_workspace.apply(CONTEXT_BYTES)
    if config.attention_config.mla_prefill_backend is None and current_platform.has_device_capability(90):
        register_mla_prefill_backend(MLAPrefillBackendEnum.CUSTOM)(LatentPrompts)
        config.attention_config.mla_prefill_backend = MLAPrefillBackendEnum.CUSTOM
