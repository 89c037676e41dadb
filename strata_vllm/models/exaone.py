"""EXAONE's mixtures of experts, from safetensors. Each layer has a clamp of its own."""

from strata_kernels.experts.gating import Activation
from strata_vllm.formats.hf_config import Config, read_limit
from strata_vllm.models.common.family import Family


class Exaone(Family):
    model_types = ("exaone_moe",)
    classes = ("ExaoneMoeForCausalLM", "ExaoneMoEForCausalLM")

    def activation(self, config: Config, layer: int) -> Activation:
        return Activation(limit=read_limit(config, "swiglu_limits", layer))


FAMILY = Exaone()
