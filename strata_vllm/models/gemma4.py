"""Gemma 4's mixtures of experts, from safetensors."""

from collections.abc import Iterator

from strata_kernels.experts.gating import GELU_TANH, Activation
from strata_vllm.formats.hf_config import Config
from strata_vllm.models.common.family import Family


class Gemma4(Family):
    model_types = ("gemma4_text",)
    classes = ("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration")

    def activation(self, config: Config, layer: int) -> Activation:
        return Activation(GELU_TANH)

    def unfollowed_fields(self, config: Config) -> Iterator[str]:
        if config.get("hidden_activation") not in (None, "gelu_pytorch_tanh"):
            yield "hidden_activation"


FAMILY = Gemma4()
