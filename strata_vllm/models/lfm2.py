"""LFM2's mixtures of experts, from safetensors."""

from strata_vllm.models.common.family import Family
from strata_vllm.spec.model import Parsers


class Lfm2(Family):
    model_types = ("lfm2_moe",)
    classes = ("Lfm2MoeForCausalLM",)
    parsers = Parsers(tools="lfm2")


FAMILY = Lfm2()
