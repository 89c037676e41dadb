"""vLLM's n-gram drafts, in place of MTP, change no logprob."""

import json

import pytest
import torch

from benchmarks.harness.metrics import metric, wait_until
from tests.support.serving import TOLERANCE, serving, worst_difference
from tests.support.tiny_models import tiny_model

ALLOWED = [40, 41, 42]  # so few that a reply repeats itself, and later drafts are right
PROMPT = [40, 7, 41, 8, 42, 9, 10]  # what follows them here is not allowed, so the first drafts are wrong


def reference_for(model, prompt, reply):
    with torch.no_grad():
        best = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1].log_softmax(-1).topk(5)
    steps = zip(best.indices.tolist(), best.values.tolist(), strict=True)
    return {"tokens": reply, "logprobs": [list(zip(*step, strict=True)) for step in steps]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "method"), [("granitemoe", "ngram"), ("qwen35moe", "ngram_gpu"), ("qwen4exp", "ngram")]
)
def test_logprobs_match_transformers_with_drafts_accepted_and_rejected(architecture, method, device, tmp_path):
    from transformers import AutoModelForCausalLM

    model = tiny_model(architecture)
    config = {"method": method, "num_speculative_tokens": 2, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    flags = ["--max-model-len", "256", "--speculative-config", json.dumps(config)]
    flags += ["--strata-gpus", "0:4GiB"] if device.type == "cuda" else []

    with serving(model.folder, tmp_path, *flags) as (server, endpoint):
        reply = endpoint.complete(PROMPT, 16, logprobs=20, allowed_token_ids=ALLOWED)
        wait_until(lambda: metric(server.url, "vllm:spec_decode_num_accepted_tokens_total"))
        num_drafted, num_accepted = (
            metric(server.url, f"vllm:spec_decode_num_{kind}_tokens_total") for kind in ("draft", "accepted")
        )

    reference = AutoModelForCausalLM.from_pretrained(model.folder, dtype=torch.float32)
    worst = worst_difference(reply, reference_for(reference, PROMPT, reply.tokens))
    print(f"{num_accepted:g} of {num_drafted:g} drafts accepted; worst logprob difference {worst:.3f}")
    assert num_accepted < num_drafted
    assert worst < TOLERANCE
