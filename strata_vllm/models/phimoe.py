"""Phi-3.5-MoE and its smaller kin, from safetensors."""

from collections.abc import Iterator

from strata_vllm.formats.hf_config import Config
from strata_vllm.models.common.family import Family

_FIXED = {
    "num_experts_per_tok": 2,
    "router_jitter_noise": 0.01,
    "attention_bias": True,
    "lm_head_bias": True,
}  # in vLLM


class PhiMoe(Family):
    model_types = ("phimoe",)
    classes = ("PhiMoEForCausalLM",)

    def unfollowed_fields(self, config: Config) -> Iterator[str]:
        yield from super().unfollowed_fields(config)
        yield from (key for key, value in _FIXED.items() if config.get(key, value) != value)

    def patch_vllm(self, has_gpu: bool) -> None:
        from strata_patches import head_bias

        head_bias.apply()


FAMILY = PhiMoe()
