"""A model is replaced while its server starts, and is then touched and written to."""

import json
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.harness.endpoint import EndpointError
from benchmarks.harness.metrics import metric, wait_until
from tests.gguf.editing import editable
from tests.support.serving import TOLERANCE, check_answers, serving
from tests.support.tiny_models import tiny_drafted, tiny_model

YARN = {"rope_type": "yarn", "factor": 64.0, "original_max_position_embeddings": 4}


def with_more_experts(block, count):
    """As the original's draft is to a pruned model. The block's own experts come last."""
    for name, (data, kind) in block.tensors.items():
        if name.endswith(("_exps.weight", "ffn_gate_inp.weight")):
            block.tensors[name] = np.concatenate([np.zeros_like(data[: count - len(data)]), data]), kind
    return block.set("{arch}.expert_count", count)


def answer_with_yarn(folder, prompt, num_tokens):
    config = AutoConfig.from_pretrained(folder)
    config.rope_parameters |= YARN
    config.max_position_embeddings = 256
    model, tokens, logprobs = AutoModelForCausalLM.from_pretrained(folder, config=config, dtype=torch.float32), [], []
    for _ in range(num_tokens):
        with torch.no_grad():
            top = model(torch.tensor([prompt + tokens])).logits[0, -1].log_softmax(-1).topk(5)
        tokens.append(top.indices[0].item())
        logprobs.append(list(zip(top.indices.tolist(), top.values.tolist(), strict=True)))
    return {"prompt": prompt, "tokens": tokens, "logprobs": logprobs}


def replace_once_checked(paths, log, is_over):
    """vLLM names the model's class once Strata has checked it, and before the engine's process starts."""
    while not (is_over.is_set() or (log.exists() and "Resolved architecture" in log.read_text())):
        time.sleep(0.01)
    for path in paths:
        path.with_name("new").write_bytes(bytes(path.stat().st_size))
        path.with_name("new").replace(path)
    return "Loading" not in log.read_text()


@pytest.mark.parametrize("form", ["gguf", pytest.param("safetensors", marks=pytest.mark.slow)])
def test_only_changed_bytes_stop_a_server(form, device, tmp_path):
    """With YaRN as model cards write it, most experts on disk and, for the GGUF, a draft of 24 experts."""
    tiny, drafted = tiny_model("qwen35moe"), tiny_drafted("qwen35moe")
    if form == "gguf":
        model = weights = editable("qwen35moe").set("{arch}.context_length", 64).write(tmp_path / "m.gguf")
        files = [model, with_more_experts(editable("qwen35moe", drafted.gguf), 24).write(tmp_path / "mtp-m.gguf")]
    else:
        model = shutil.copytree(drafted.folder, tmp_path / "model")
        files = [weights := model / "model.safetensors"]
    os.link(weights, original := tmp_path / "original")
    case = answer_with_yarn(tiny.folder, tiny.reference[1]["prompt"], 3)
    unscaled = dict(tiny.reference[1]["logprobs"][0])
    assert max(abs(unscaled.get(token, value) - value) for token, value in case["logprobs"][0]) > 2 * TOLERANCE
    flags = ["--max-model-len", "256", "--hf-overrides", json.dumps({"text_config": {"rope_parameters": YARN}})]
    flags += ["--strata-ram", "2400KiB", "--strata-cpu-threads", "1", "--strata-draft-tokens", "1"]
    flags += ["--strata-gpus", "0:4GiB", "--strata-cache", "300KiB"] * (device.type == "cuda")

    with ThreadPoolExecutor() as pool:
        is_over = threading.Event()
        replacing = pool.submit(replace_once_checked, files, tmp_path / "server.log", is_over)
        try:
            with serving(model, tmp_path, *flags) as (server, endpoint):
                assert replacing.result(), "the files were replaced too late"
                check_answers(endpoint, [case], 3)
                wait_until(lambda: metric(server.url, "strata_draft_tokens_total") > 0)
                assert metric(server.url, "strata_ram_slots") < 64

                original.touch()
                check_answers(endpoint, [case], 1)

                with original.open("r+b") as file:
                    file.write(b"other")
                with pytest.raises(EndpointError):
                    endpoint.complete(case["prompt"], 1)
                wait_until(lambda: f"{weights} changed while it was in use" in server.log.read_text())
        finally:
            is_over.set()
