"""LFM2's mixtures of experts, from safetensors."""

from strata_vllm.formats.hf_config import Config, layer_type, read_size
from strata_vllm.models.common.family import Family
from strata_vllm.spec.model import Parsers


class Lfm2(Family):
    model_types = ("lfm2_moe",)
    classes = ("Lfm2MoeForCausalLM",)
    parsers = Parsers(tools="lfm2")

    def cache_sizes(self, config: Config, layer: int) -> dict[str, int]:
        state_bytes = 2 * config["hidden_size"] * read_size(config, "conv_L_cache", 3)
        return {"state_bytes": state_bytes} if layer_type(config, layer) == "conv" else {}

    def needs_floats(self, matrix: str, config: Config) -> bool:
        return ".conv." in matrix or super().needs_floats(matrix, config)


FAMILY = Lfm2()
