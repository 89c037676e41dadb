"""gpt-oss against transformers, from each of its forms, and through each lane."""

import pytest

from benchmarks.harness.metrics import metric, wait_until
from tests.serving.test_stages import stage_flags
from tests.support.random_models import differences, prompt_of
from tests.support.serving import TOLERANCE, serving
from tests.support.tiny_gpt_oss import NUM_EXPERTS, NUM_LAYERS, WINDOW, reference_model, tiny_gpt_oss

LANES = {
    "link": ["--strata-cpu-share", "0"],
    "cpu": ["--strata-cpu-share", "1", "--strata-cpu-threads", "2"],
    "disk": ["--strata-ram", "800KiB", "--strata-cpu-threads", "1"],
    "disk of floats": ["--strata-ram", "2500KiB", "--strata-cpu-threads", "1"],
}


def worst_difference(endpoint, model, prompt, num_tokens=6, **extra):
    reply = endpoint.complete(prompt, num_tokens, logprobs=5, **extra)
    logprobs = reply.prompt_logprobs[1:] + reply.logprobs
    return differences(model, prompt + reply.tokens, logprobs).max().item()


@pytest.mark.parametrize(
    ("form", "lanes"),
    [
        ("q8_0.gguf", "disk"),
        pytest.param("mxfp4", "link", marks=pytest.mark.slow),
        pytest.param("bf16", "disk of floats", marks=pytest.mark.slow),
        pytest.param("mxfp4", "cpu", marks=pytest.mark.gpu),
    ],
)
def test_logprobs_match_transformers(form, lanes, device, tmp_path):
    flags, model = ["--max-model-len", "256", "--block-size", "32", *LANES[lanes]], reference_model(form)
    if device.type == "cuda":  # a few slots
        flags += ["--strata-gpus", "0:4GiB", "--strata-cache", "600KiB" if form == "bf16" else "160KiB"]

    with serving(tiny_gpt_oss(form), tmp_path, *flags) as (server, endpoint):
        long = prompt_of(6 * WINDOW)
        worst = max(
            worst_difference(endpoint, model, each, prompt_logprobs=5) for each in (prompt_of(WINDOW - 3), long)
        )
        worst = max(worst, worst_difference(endpoint, model, long + prompt_of(9)))  # from the prefix cache
        print(f"gpt-oss {form} {lanes}: worst logprob difference {worst:.3f}")

        assert worst < TOLERANCE
        wait_until(lambda: metric(server.url, "vllm:prefix_cache_hits_total") > WINDOW)
        if lanes.startswith("disk"):
            wait_until(lambda: metric(server.url, "strata_disk_read_bytes_total") > 0)
            assert 0 < metric(server.url, "strata_ram_slots") < NUM_LAYERS * NUM_EXPERTS


@pytest.mark.slow
def test_in_two_stages(tmp_path):
    flags = [*stage_flags("1"), "--max-model-len", "256"]
    with serving(tiny_gpt_oss("q8_0.gguf"), tmp_path, *flags) as (_, endpoint):
        assert worst_difference(endpoint, reference_model("q8_0.gguf"), prompt_of(3 * WINDOW), 3) < TOLERANCE


@pytest.mark.slow
def test_sliding_windows_in_a_simulated_cards_elastic_memory(device, tmp_path):
    if device.type == "cuda":
        pytest.skip("a real card runs them in the tests above")
    flags = ["--worker-cls", "tests.support.simulated_card.QuickSimulatedWorker", "--strata-cache", "800KiB"]
    flags += ["--max-model-len", "64", "--max-num-seqs", "1", "--max-num-batched-tokens", "20", *LANES["link"]]

    with serving(tiny_gpt_oss("mxfp4"), tmp_path, *flags, env={"FAULTS": str(tmp_path)}) as (_, endpoint):
        assert worst_difference(endpoint, reference_model("mxfp4"), prompt_of(3 * WINDOW), 2) < TOLERANCE
