"""vLLM's classes with experts that are not served from safetensors, by the cause."""

from strata_vllm.models.common.classes import UNCHECKED
from strata_vllm.models.common.family import Family

_BY_CAUSE = {
    "Its experts have no gate, and Strata's kernels need one": """
        ErgoForCausalLM Nemotron4ForConditionalGeneration NemotronHForCausalLM NemotronHPuzzleForCausalLM
        NemotronH_Nano_Omni_Reasoning_V3 NemotronH_Nano_VL_V2 NemotronH_Omni_Reasoning_V3
        NemotronH_Super_Omni_Reasoning_V3
    """,
    "Its router also chooses experts that have no weights": "LongcatFlashForCausalLM LongcatFlashNgramForCausalLM",
    "Its layers share their experts, and Strata places each layer's own": "InternS2MobiusForConditionalGeneration",
    "vLLM loads or runs its experts with code of its own, in which Strata has no place": """
        HfMoondream Inkling2ForConditionalGeneration Inkling2LoopForConditionalGeneration InklingForCausalLM
        InklingForConditionalGeneration MiniCPMForCausalLM Moondream3ForCausalLM MuseSparkForConditionalGeneration
    """,
    "Its sparse attention needs DeepGEMM, which Strata does not use": """
        DeepseekV32ForCausalLM GlmMoeDsaForCausalLM HYV4ForCausalLM HYV4VLForConditionalGeneration
    """,
    "It does not continue a text token by token": """
        DiffusionGemmaForBlockDiffusion Gemma4ForSlotDecision MingV3ASRForConditionalGeneration
        Nemotron3_5TranscribeForConditionalGeneration Qwen3_5ForSlotDecision
    """,
    UNCHECKED: """
        AliceAIForCausalLM AriaForConditionalGeneration BailingMoeV2_5ForCausalLM BailingMoeV3ForCausalLM
        BailingMoeV3VLForConditionalGeneration BeamForCausalLM DeepseekForCausalLM DeepseekOCR2ForCausalLM
        DeepseekOCRForCausalLM DeepseekV41ForCausalLM DeepseekVLV2ForCausalLM Dots3NoteForCausalLM
        Ernie4_5_VLMoeForConditionalGeneration Gemma4UnifiedForConditionalGeneration Glm5NextForCausalLM
        HYV4FlashForCausalLM HYV4FlashVLForConditionalGeneration InternS1ForConditionalGeneration
        InternS1ProForConditionalGeneration InternS2PreviewForConditionalGeneration K2HorizonForCausalLM
        KimiK25ForConditionalGeneration KimiK31ForConditionalGeneration KimiK3ForConditionalGeneration
        KimiLinearForCausalLM KimiVLForConditionalGeneration MiMoV2FlashForCausalLM MiMoV2ForCausalLM
        MiMoV2OmniForCausalLM MiniCPMV4_7ForConditionalGeneration MiniMaxM3SparseForCausalLM
        MiniMaxM3SparseForConditionalGeneration MistralLarge3ForCausalLM MistralLarge4ForCausalLM Ovis2_6_MoeForCausalLM
        PanguProMoEV2ForCausalLM PanguUltraMoEForCausalLM Qwen3OmniMoeThinkerForConditionalGeneration
        Qwen4MoeForConditionalGeneration Step3TextForCausalLM Step3VLForConditionalGeneration Step3p5ForCausalLM
        Step3p7ForConditionalGeneration Step5ForCausalLM Step5ForConditionalGeneration UnlimitedOCR2TextForCausalLM
        UnlimitedOCRForCausalLM ZayaForCausalLM
    """,
}


class Refused(Family):
    refusals = {name: cause for cause, names in _BY_CAUSE.items() for name in names.split()}


FAMILY = Refused()
