"""Flint, GLM-5.3 and DeepSeek-V4, converted by llama.cpp, against transformers."""

import json

import pytest
import torch

from benchmarks.accuracy.quantizing import config_of
from benchmarks.harness.metrics import metric, wait_until
from tests.serving.test_ngram_drafts import ALLOWED, PROMPT, reference_for
from tests.support.quantized import write_quantized
from tests.support.serving import TOLERANCE, check_answers, serving, worst_difference
from tests.support.stand_in_machine import start_on
from tests.support.tiny_pooled import PRE_TOKENIZERS, tiny_model


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def flags_for(device, num_stages=1):
    flags = ["--max-model-len", "256", "--max-num-seqs", "4", *["--strata-split", "2"] * (num_stages - 1)]
    if device.type == "cuda":
        flags += ["--strata-gpus", ",".join(["0:4GiB"] * num_stages), "--strata-cache", "256KiB"]
    return flags


def check_next_turn(endpoint, case, num_said):
    """After a reply of so many tokens. It goes on inside a block, so the block must hold all that it needs."""
    prompt = case["prompt"] + case["tokens"][: num_said + 1]
    asked = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 20, "return_tokens_as_token_ids": True}
    answer = endpoint.call("/v1/completions", asked)
    (ours,) = answer["choices"][0]["logprobs"]["top_logprobs"]
    assert max(abs(ours[f"token_id:{token}"] - value) for token, value in case["logprobs"][num_said + 1]) < TOLERANCE
    assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] >= len(prompt) - 2


@pytest.mark.parametrize(
    ("architecture", "form", "num_stages"),
    [
        ("flint", "quantized", 1),
        slow("flint", "folder", 2),
        ("glm5-next", "quantized", 1),
        slow("glm5-next", "folder", 2),
        ("deepseek4", "quantized", 1),
        slow("deepseek4", "quantized", 2),
    ],
)
def test_logprobs_match_transformers(architecture, form, num_stages, device, tmp_path, pytestconfig):
    model = tiny_model(architecture)
    cases = model.quantized_reference if form == "quantized" else model.reference
    with serving(getattr(model, form), tmp_path, *flags_for(device, num_stages)) as (_, endpoint):
        worst = check_answers(endpoint, cases[:1], 3)
        if architecture != "flint":  # vLLM's sliding windows go on only from a block's end
            check_next_turn(endpoint, cases[0], 3)
        if device.type == "cuda" or (pytestconfig.getoption("slow") and num_stages == 1):  # interpreting takes a minute
            worst = max(worst, check_answers(endpoint, cases, cache_salt="batch"))
        print(f"{architecture} {form} on {num_stages}: worst logprob difference {worst:.3f}")


@pytest.mark.slow
def test_glm_in_fp8_matches_transformers_with_drafts_accepted_and_rejected(device, tmp_path):
    from transformers import AutoModelForImageTextToText

    forms = {r"language_model.*(mlp\..*_proj|\.(q_[ab]|kv_b|o)_proj|_with_mqa|\.wq_b|\.wk)\.weight": "block-fp8"}
    folder = write_quantized(tiny_model("glm5-next").folder, tmp_path, forms, config_of("block-fp8"))
    drafts = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    with serving(folder, tmp_path, *flags_for(device), "--speculative-config", json.dumps(drafts)) as (
        server,
        endpoint,
    ):
        reply = endpoint.complete(PROMPT, 12, logprobs=20, allowed_token_ids=ALLOWED)
        wait_until(lambda: metric(server.url, "vllm:spec_decode_num_accepted_tokens_total"))
        drafted, accepted = (
            metric(server.url, f"vllm:spec_decode_num_{kind}_tokens_total") for kind in ("draft", "accepted")
        )
    reference = AutoModelForImageTextToText.from_pretrained(tmp_path / "dequantized", dtype=torch.float32)
    worst = worst_difference(reply, reference_for(reference, PROMPT, reply.tokens))
    print(f"{accepted:g} of {drafted:g} drafts accepted; worst logprob difference {worst:.3f}")
    assert accepted < drafted and worst < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("architecture", PRE_TOKENIZERS)
def test_an_rtx_30_card_needs_nothing_that_is_compiled_with_nvcc(architecture, tmp_path):
    choices = start_on("86:12", tiny_model(architecture).gguf, tmp_path).choices
    assert (choices["capability"], choices["dtype"], choices["compiled"]) == (86, "torch.bfloat16", [])
