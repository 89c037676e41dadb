"""Llama 4, from safetensors."""

from strata_vllm.formats.hf_config import Config
from strata_vllm.models.common.family import Family


class Llama4(Family):
    model_types = ("llama4_text",)
    classes = ("Llama4ForCausalLM", "Llama4ForConditionalGeneration")

    def needs_floats(self, matrix: str, config: Config) -> bool:
        """vLLM reorders the rows of q and k as it loads them, and stacks them with v."""
        is_stacked = matrix.endswith((".q_proj.weight", ".k_proj.weight", ".v_proj.weight"))
        return is_stacked or super().needs_floats(matrix, config)


FAMILY = Llama4()
