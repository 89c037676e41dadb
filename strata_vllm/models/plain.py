"""Classes that are served from safetensors with nothing of their own. Each has a tiny model that is checked."""

from strata_vllm.models.common.family import Family


class Plain(Family):
    classes = (
        "AfmoeForCausalLM",
        "AXK1ForCausalLM",
        "BailingMoeForCausalLM",
        "BailingMoeV2ForCausalLM",
        "DeepseekV2ForCausalLM",
        "DeepseekV3ForCausalLM",
        "Dots1ForCausalLM",
        "FlexOlmoForCausalLM",
        "Glm4MoeLiteForCausalLM",
        "Glm4vMoeForConditionalGeneration",
        "GraniteMoeSWAForCausalLM",
        "HunYuanMoEV1ForCausalLM",
        "HYV3ForCausalLM",
        "Kolibri1ForCausalLM",
        "MellumForCausalLM",
        "MiniCPM5MoEForCausalLM",
        "MiniMaxM2ForCausalLM",
        "MixtralForCausalLM",
        "OlmoeForCausalLM",
        "Param2MoEForCausalLM",
        "Qwen2MoeForCausalLM",
        "Qwen3NextForCausalLM",
        "Qwen3VLMoeForConditionalGeneration",
        "SarvamMLAForCausalLM",
        "SarvamMoEForCausalLM",
        "SolarOpenForCausalLM",
    )


FAMILY = Plain()
