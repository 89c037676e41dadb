"""Gemma 4's mixtures of experts, from safetensors."""

from collections.abc import Iterator

from strata_kernels.experts.gating import GELU_TANH, Activation
from strata_vllm.formats.hf_config import Config, layer_type, read_size
from strata_vllm.models.common.family import Family


class Gemma4(Family):
    model_types = ("gemma4_text",)
    classes = ("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration")

    def activation(self, config: Config, layer: int) -> Activation:
        return Activation(GELU_TANH)

    def cache_sizes(self, config: Config, layer: int) -> dict[str, int]:
        if layer_type(config, layer) != "full_attention" or not config.get("num_global_key_value_heads"):
            return {}
        num_heads, head_size = (
            read_size(config, "num_global_key_value_heads", 1),
            read_size(config, "global_head_dim", 512),
        )
        return {"kv_values": 2 * num_heads * head_size} if config.get("attention_k_eq_v") else {}

    def unfollowed_fields(self, config: Config) -> Iterator[str]:
        if config.get("hidden_activation") not in (None, "gelu_pytorch_tanh"):
            yield "hidden_activation"


FAMILY = Gemma4()
