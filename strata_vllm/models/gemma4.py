"""Gemma 4's mixtures of experts, from safetensors."""

import re
from collections.abc import Iterator
from typing import Any

from strata_kernels.experts.gating import GELU_TANH, Activation
from strata_vllm.formats.hf_config import Config, layer_type, read_size
from strata_vllm.models.common.family import Family


class Gemma4(Family):
    model_types = ("gemma4_text",)
    classes = ("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration")

    def traits(self, config: Config) -> dict[str, Any]:
        return {"needs_bfloat16": True}  # only such cards have the shared memory for its heads of 512 values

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

    def needs_floats(self, matrix: str, config: Config) -> bool:
        """Where keys serve as values, vLLM loads them twice into the stack that has the queries."""
        match = re.fullmatch(r"layers\.(\d{1,9})\.self_attn\.[qk]_proj\.weight", matrix)
        if match and config.get("attention_k_eq_v"):
            return layer_type(config, int(match[1])) == "full_attention"
        return super().needs_floats(matrix, config)

    def unfollowed_fields(self, config: Config) -> Iterator[str]:
        if config.get("hidden_activation") not in (None, "gelu_pytorch_tanh"):
            yield "hidden_activation"


FAMILY = Gemma4()
