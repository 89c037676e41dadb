"""Each class that is served from safetensors, against transformers."""

from statistics import median

import pytest

from strata_vllm.formats.safetensors import read_tensors
from tests.support.tiny_classes import TINY, compare, compare_quantized, in_a_fork

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("classes")]

# One for each kind of attention, loader and activation. A card runs all the others too.
IN_16_BITS = [
    "AfmoeForCausalLM", "DeepseekV3ForCausalLM", "Gemma4ForCausalLM", "GraniteMoeHybridForCausalLM",
    "Lfm2MoeForCausalLM", "Llama4ForCausalLM", "PhiMoEForCausalLM", "Qwen2MoeForCausalLM",
]  # fmt: skip
QUANTIZED_IN_16_BITS = {
    "DeepseekV3ForCausalLM": "block-fp8",
    "Gemma4ForConditionalGeneration": "modelopt-nvfp4",
    "Llama4ForCausalLM": "compressed-fp8",
    "MiniMaxM2ForCausalLM": "compressed-nvfp4",
    "Qwen3NextForCausalLM": "compressed-mxfp4",
}


def assert_near(name, differences, without_experts):
    """Rounding changes a few tokens' routes, so most places are compared, and not all."""
    print(f"{name}: median logprob difference {median(differences):.3f}, {median(without_experts):.3f} with no experts")
    assert median(differences) < median(without_experts) / 8


@pytest.mark.parametrize(
    ("name", "transposes"),
    [*((name, False) for name in TINY), pytest.param("Qwen3VLMoeForConditionalGeneration", True, id="as published")],
)
def test_logprobs_are_transformers_in_float32(name, transposes, device, tmp_path):
    if device.type == "cuda":
        pytest.skip("a card takes only 16 bits")

    differences, without_experts = in_a_fork(compare, name, tmp_path, "float32", transposes)

    stays_in_16_bits = transposes or "Llama4" in name  # experts that Strata transposes keep the file's type
    assert max(differences) < (0.03 if stays_in_16_bits else 1e-3) and median(without_experts) > 0.1


@pytest.mark.parametrize(
    "name", [name if name in IN_16_BITS else pytest.param(name, marks=pytest.mark.gpu) for name in TINY]
)
def test_logprobs_are_near_transformers_in_bfloat16(name, tmp_path):
    differences, without_experts = in_a_fork(compare, name, tmp_path, "bfloat16")

    assert_near(name, differences, without_experts)


@pytest.mark.parametrize("name", TINY)
def test_block_fp8_gives_transformers_logprobs_and_is_held_as_planned(name, device, tmp_path):
    if device.type == "cuda":
        pytest.skip("a card takes only 16 bits")

    differences, without_experts, miscounted = in_a_fork(compare_quantized, name, tmp_path, "block-fp8")

    assert max(differences) < (0.03 if "Llama4" in name else 1e-3) and median(without_experts) > 0.1
    assert miscounted == []


@pytest.mark.parametrize(
    ("name", "form", "stacks"),
    [
        ("Qwen3VLMoeForConditionalGeneration", "block-fp8", "transposed"),
        ("Qwen3VLMoeForConditionalGeneration", "block-fp8", "as saved"),
        ("Gemma4ForCausalLM", "block-fp8", "as saved"),
        ("Llama4ForCausalLM", "modelopt-fp8", "as saved"),
    ],
)
def test_fp8_experts_in_one_tensor_give_transformers_logprobs(name, form, stacks, device, tmp_path):
    if device.type == "cuda":
        pytest.skip("a card takes only 16 bits")

    differences, without_experts, _ = in_a_fork(compare_quantized, name, tmp_path, form, "float32", stacks)

    has_transposed_floats = stacks == "transposed" or "Llama4" in name
    assert max(differences) < (0.03 if has_transposed_floats else 1e-3) and median(without_experts) > 0.1
    stored = read_tensors(tmp_path / "quantized" / "model.safetensors").values()
    assert any(each.name.endswith("experts.down_proj") and each.dtype == "F8_E4M3" for each in stored)


@pytest.mark.parametrize(("name", "form"), QUANTIZED_IN_16_BITS.items())
def test_quantized_logprobs_are_near_transformers_in_bfloat16(name, form, tmp_path):
    differences, without_experts, _ = in_a_fork(compare_quantized, name, tmp_path, form, "bfloat16")

    assert_near(name, differences, without_experts)
