"""Each architecture, converted by llama.cpp, against transformers. On a card, the cache is too small to keep up."""

from collections import Counter

import pytest

from benchmarks.harness.metrics import metric, wait_until
from benchmarks.planning.sample_rigs import read_model
from tests.support.serving import check_answers, serving
from tests.support.tiny_models import tiny_model

EXPERT_WEIGHTS, TOP_K = 3 * 128 * 64, 2
LANES = {
    "link": ["--strata-cpu-share", "0"],
    "cpu": ["--strata-cpu-share", "1", "--strata-cpu-threads", "2"],
    "disk": ["--strata-ram", "1300KiB", "--strata-cpu-threads", "1"],
}


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("architecture", "form", "lanes"),
    [
        ("qwen4exp", "quantized", "link"),
        pytest.param("qwen35moe", "quantized", "link", marks=pytest.mark.slow),  # test_drafting has it too
        ("qwen3moe", "quantized", "disk"),
        ("granitemoe", "quantized", "cpu"),
        ("glm4moe", "quantized", "cpu"),
        pytest.param("glm4moe", "folder", "link", marks=pytest.mark.slow),
        on_gpu("qwen4exp", "quantized", "cpu"),
        on_gpu("qwen4exp", "folder", "link"),
        on_gpu("qwen35moe", "folder", "disk"),
        on_gpu("granitemoe", "folder", "link"),
    ],
)
def test_logprobs_match_transformers(architecture, form, lanes, device, tmp_path):
    model = tiny_model(architecture)
    cases = model.quantized_reference if form == "quantized" else model.reference
    flags = ["--max-model-len", "256", *LANES[lanes]]
    if device.type == "cuda":  # five slots, and a token uses eight experts
        expert_bytes = EXPERT_WEIGHTS * 34 // 32 if form == "quantized" else EXPERT_WEIGHTS * 2
        flags += ["--strata-gpus", "0:4GiB", "--strata-cache", f"{5 * expert_bytes + 64}B"]
    elif architecture == "qwen4exp":  # its kernels are interpreted, a token at a time
        cases = cases[:1]

    with serving(getattr(model, form), tmp_path, *flags) as (server, endpoint):
        worst = check_answers(endpoint, cases[:1])
        if len(cases) > 1:
            worst = max(worst, check_answers(endpoint, cases, cache_salt="batch"))
        print(f"{architecture} {form} {lanes}: worst logprob difference {worst:.3f}")

        least = len(read_model(model.gguf).expert_layers) * TOP_K * sum(len(case["prompt"]) + 7 for case in cases)
        wait_until(lambda: metric(server.url, "strata_routed_experts_total") >= least)
        if device.type == "cuda":
            assert metric(server.url, "strata_cache_slots") == 5
            assert metric(server.url, "strata_cache_evictions_total") >= 3 * 14
            served = {
                name: metric(server.url, "strata_routed_experts_total", source=name) for name in ("cpu", "fetched")
            }
            assert lanes != "cpu" or served["cpu"] > 0 == served["fetched"]
            assert lanes != "link" or served["fetched"] > 0 == served["cpu"]
        if lanes == "disk":
            assert metric(server.url, "strata_ram_slots") < 64 // 2
            assert metric(server.url, "strata_disk_read_bytes_total") > 64 * EXPERT_WEIGHTS


@pytest.mark.slow
def test_the_real_decode_kernel_serves_a_model_whose_first_layer_is_dense(device, tmp_path):
    if device.type == "cuda":
        pytest.skip("a real card runs it in every other test")
    model = tiny_model("glm4moe")
    flags = [
        "--worker-cls",
        "tests.support.simulated_card.RealDecodeWorker",
        "--strata-cache",
        "128KiB",
        *LANES["link"],
    ]
    flags += ["--max-model-len", "64", "--max-num-seqs", "1", "--max-num-batched-tokens", "12"]
    with serving(model.quantized, tmp_path, *flags, env={"FAULTS": str(tmp_path)}) as (server, endpoint):
        print(f"worst logprob difference {check_answers(endpoint, model.quantized_reference[:1], 2):.3f}")
        wait_until(lambda: metric(server.url, "strata_routed_experts_total") == 3 * TOP_K)
        assert metric(server.url, "strata_model_experts") == 3 * 16 > metric(server.url, "strata_cache_slots") > 0
    assert len((tmp_path / "windows").read_text().split()) == 3 * 2  # each layer's hits, and its misses


@pytest.mark.slow
def test_the_fused_router_shared_expert_and_hyper_connections_match_transformers(device, tmp_path):
    if device.type == "cuda":
        pytest.skip("a real card runs them in every other test")
    model = tiny_model("qwen4exp")
    flags = ["--worker-cls", "tests.support.fused_decode.FusedDecodeWorker", "--max-model-len", "64"]
    with serving(model.quantized, tmp_path, *flags, env={"FAULTS": str(tmp_path)}) as (_, endpoint):
        print(f"worst logprob difference {check_answers(endpoint, model.quantized_reference[:1], 2):.3f}")
    assert Counter((tmp_path / "fused").read_text().split()) == {"route": 4, "mix_streams": 2 * 4 + 1}
