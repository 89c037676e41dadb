"""NVFP4, MXFP4 and FP8 as their quantizer wrote them, against transformers on the same weights dequantized."""

import pytest

from benchmarks.harness.metrics import metric, wait_until
from strata_vllm.models.common.gguf_model import open_gguf
from tests.serving.test_stages import stage_flags
from tests.support import llama_cpp, quantized, tiny_models
from tests.support.serving import check_answers, serving
from tests.support.tiny_classes import write_quantized_tiny
from tests.support.tiny_models import converter_job, tiny_drafted, tiny_model

FROM_DISK = "--strata-ram", "900KiB", "--strata-cpu-threads", "1"


def check(model, folder, device, *flags, lengths=(12, 40), after=lambda server: None):
    """With no GPU, Flash-Next's kernels are interpreted, and take many seconds a token."""
    cases, num_tokens = quantized.references(folder, lengths), 8 if device.type == "cuda" or len(lengths) > 1 else 3
    flags = ["--max-model-len", "256", *flags]
    flags += ["--strata-gpus", "0:4GiB", "--strata-cache", "200KiB"] * (device.type == "cuda")
    with serving(model, folder, *flags) as (server, endpoint):
        print(f"worst logprob difference {check_answers(endpoint, cases, num_tokens):.3f}")
        after(server)


def has_read_from_disk(server):
    wait_until(lambda: metric(server.url, "strata_missed_experts_total", tier="disk"))


def test_every_form_in_one_model_with_experts_on_disk(device, tmp_path):
    model = quantized.write_quantized(tiny_model("qwen3moe").folder, tmp_path, quantized.EVERY_FORM)

    check(model, tmp_path, device, *FROM_DISK, after=has_read_from_disk)


@pytest.mark.slow
def test_each_stage_loads_its_own_layers(tmp_path):
    model = quantized.write_quantized(tiny_model("qwen3moe").folder, tmp_path, quantized.EVERY_FORM)

    with serving(model, tmp_path, *stage_flags("2")) as (_, endpoint):
        check_answers(endpoint, quantized.references(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["DeepseekV3ForCausalLM", "MiniMaxM2ForCausalLM", "Qwen3NextForCausalLM"])
def test_classes_that_are_published_in_fp8_with_an_mtp_block_run_in_stages_from_disk(name, device, tmp_path):
    if device.type == "cuda":
        pytest.skip("in 16 bits, these models' routes change with the rounding")
    cases = tiny_models._reference(write_quantized_tiny(name, tmp_path, "block-fp8", left="lm_head"), (12, 40))
    model = quantized.add_unused_draft(tmp_path / "quantized", "mtp.layers.0" if "Qwen" in name else "model.layers.4")
    flags = *stage_flags("2"), "--dtype", "float32", "--strata-ram", "3MiB" if "MiniMax" in name else "1MiB"

    with serving(model, tmp_path, *flags) as (server, endpoint):
        assert check_answers(endpoint, cases) < 1e-3
        has_read_from_disk(server)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("source", "flags"), [("fetched", ("--strata-cpu-share", "0")), ("cpu", ("--strata-cpu-share", "0.5", *FROM_DISK))]
)
def test_a_card_serves_every_form_through_its_lanes(source, flags, device, tmp_path):
    model = quantized.write_quantized(tiny_model("qwen3moe").folder, tmp_path, quantized.EVERY_FORM)

    def has_used_the_lane(server):
        wait_until(lambda: metric(server.url, "strata_routed_experts_total", source=source))

    check(model, tmp_path, device, *flags, after=has_used_the_lane)


def test_nvidias_flash_next_with_its_draft_and_table(device, tmp_path):
    model = quantized.write_as_nvidias(tiny_drafted("qwen4exp").folder, tmp_path)

    def has_drafted(server):
        wait_until(lambda: metric(server.url, "strata_draft_tokens_total"))

    check(model, tmp_path, device, "--strata-draft-tokens", "1", lengths=(12,), after=has_drafted)


@pytest.mark.slow
def test_nvidias_flash_next_through_llama_cpps_converter(device, tmp_path):
    model = quantized.write_as_nvidias(tiny_drafted("qwen4exp").folder, tmp_path)
    llama_cpp.convert([converter_job("qwen4exp", model, tmp_path / "nvfp4.gguf")])
    assert open_gguf(tmp_path / "nvfp4.gguf").ngram_table.qtype.name == "F8_E4M3"

    check(tmp_path / "nvfp4.gguf", tmp_path, device, lengths=(12,))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "form"),
    [
        ("qwen4exp", "block-fp8"),
        ("qwen35moe", "compressed-nvfp4"),
        ("glm4moe", "compressed-fp8"),
        ("granitemoe", "modelopt-nvfp4"),
    ],
)
def test_each_family_with_its_dense_layers_quantized(architecture, form, device, tmp_path):
    model = quantized.write_in_one_form(tiny_model(architecture).folder, tmp_path, form)

    check(model, tmp_path, device, lengths=(12,))


@pytest.mark.parametrize("flags", [(), pytest.param(FROM_DISK, marks=pytest.mark.slow)], ids=["ram", "disk"])
def test_nvfp4_through_llama_cpps_converter(flags, device, tmp_path):
    model = quantized.write_in_one_form(tiny_model("qwen35moe").folder, tmp_path, "modelopt-nvfp4")
    llama_cpp.convert([converter_job("qwen35moe", model, tmp_path / "nvfp4.gguf")])
    gguf = open_gguf(tmp_path / "nvfp4.gguf")
    assert gguf.experts[0].has_factors
    assert gguf.dense["model.layers.0.linear_attn.out_proj.weight"].parts[0].held_type.name == "SCALED_NVFP4"

    check(tmp_path / "nvfp4.gguf", tmp_path, device, *flags)
