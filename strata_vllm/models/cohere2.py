"""Cohere's mixtures of experts, from safetensors."""

import os

from strata_vllm.models.common.family import Family


class Cohere2(Family):
    model_types = ("cohere2_moe",)
    classes = ("Cohere2MoeForCausalLM",)

    def patch_vllm(self, has_gpu: bool) -> None:
        # vLLM would run the experts on a stream of its own, and the lanes order their work by the step's.
        os.environ.setdefault("VLLM_COHERE2_ATTN_MOE_DUAL_STREAM_TOKEN_THRESHOLD", "0")


FAMILY = Cohere2()
