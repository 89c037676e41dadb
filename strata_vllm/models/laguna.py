"""Laguna, from safetensors."""

from collections.abc import Iterator

from strata_vllm.formats.hf_config import Config
from strata_vllm.models.common.family import Family


class Laguna(Family):
    model_types = ("laguna",)
    classes = ("LagunaForCausalLM",)

    def unfollowed_fields(self, config: Config) -> Iterator[str]:
        yield from super().unfollowed_fields(config)
        if config.get("moe_apply_router_weight_on_input"):
            yield "moe_apply_router_weight_on_input"

    def patch_vllm(self, has_gpu: bool) -> None:
        from strata_patches import bias_beside_experts

        bias_beside_experts.apply()


FAMILY = Laguna()
