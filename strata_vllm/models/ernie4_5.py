"""ERNIE 4.5, from safetensors."""

from strata_vllm.models.common.family import Family
from strata_vllm.spec.model import Parsers


class Ernie45(Family):
    model_types = ("ernie4_5_moe", "ernie4_5_moe_vl")
    classes = ("Ernie4_5_MoeForCausalLM",)
    parsers = Parsers(reasoning=("ernie45", "<response>"))


FAMILY = Ernie45()
