"""Servers with a disk cache, long prompts for it, and ways to see and to spoil what it has saved."""

import copy
import json
import shutil
import struct
import zlib
from contextlib import contextmanager
from itertools import takewhile
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file

from benchmarks.harness.metrics import metric
from benchmarks.speed.conversations import finish_saves, restored_tokens
from strata_vllm.conversations.entries import FOLDER, HEADER_BYTES, end_of
from tests.support.serving import TOLERANCE, check_answers, serving
from tests.support.tiny_models import NUM_LOGPROBS, NUM_PLAIN_TOKENS, tiny_drafted

HAS_GPU = torch.cuda.is_available()
# Attention must leave tokens out. CUDA's top-k takes no smaller budget, and the interpreter no longer prompt.
SPARSE_LENGTH, SPARSE_BUDGET = (4098, 2048) if HAS_GPU else (130, 16)


@contextmanager
def saving(shared, split, *flags):
    """A server of `shared.model`, with its state in `shared.folder`."""
    flags = ["--max-model-len", "1400", "--max-num-seqs", "2", "--strata-disk-cache", "1GiB", *flags]
    flags += ["--strata-cpu-threads", "2"]
    flags += ["--strata-split", split] if split else []
    if HAS_GPU:
        caps = ",".join(["0:6GiB"] * (split.count(",") + 2 if split else 1))
        flags += ["--strata-gpus", caps, "--strata-gpu-order", "as-given", "--strata-helpers", "none"]
    env = {"VLLM_SERVER_DEV_MODE": "1", "FAULTS": str(shared.folder)}
    with serving(shared.model, shared.folder, *flags, env=env) as (server, endpoint):

        def restores(*cases, **extra):
            """Checks the answers, and returns how many tokens came from disk."""
            before = restored_tokens(server)
            print(f"worst logprob difference {check_answers(endpoint, cases, 2, **extra):.3f}")
            forget_in_memory(endpoint)
            return restored_tokens(server) - before

        def count(name, **labels):
            return metric(server.url, f"strata_disk_cache_{name}", **labels)

        yield SimpleNamespace(server=server, endpoint=endpoint, restores=restores, count=count, **vars(shared))


def sparse_model(folder):
    config, weights = folder / "config.json", folder / "model.safetensors"
    shutil.copytree(tiny_drafted("qwen4exp").folder, folder)
    changes = {"indexer_budget": SPARSE_BUDGET, "max_position_embeddings": 8192}
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    if HAS_GPU:  # or any half of so many tokens would give much the same answer
        tensors = load_file(weights)
        tensors["model.layers.3.self_attn.q_norm.weight"].mul_(3).add_(2)
        tensors["model.layers.3.self_attn.o_proj.weight"].mul_(4)
        save_file(tensors, weights, {"format": "pt"})
    return folder


def long_cases(folder, *lengths, num_steps=2, **overrides):
    """A random prompt of each length, with transformers' answer. Each ends with a token after which that is clear."""
    from transformers import AutoModelForCausalLM

    dtypes = (torch.float32, torch.bfloat16)
    models = [AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **overrides) for dtype in dtypes]
    return [_clear_case(models, seed, length, num_steps) for seed, length in enumerate(lengths)]


@torch.no_grad()
def _clear_case(models, seed, length, num_steps):
    """Where attention picks among thousands of tokens, rounding to bfloat16 alone can move a logprob by 0.5."""
    start = torch.randint(NUM_PLAIN_TOKENS, (1, length - 1), generator=torch.Generator().manual_seed(seed))
    exact, rounded = ((model, model(start, use_cache=True, logits_to_keep=1).past_key_values) for model in models)
    for last in range(NUM_PLAIN_TOKENS):
        steps = list(takewhile(lambda step: -step.topk(2).values.diff() >= 0.4, _greedy(*exact, last, num_steps)))
        if len(steps) < num_steps:
            continue
        values, ids = torch.stack(steps).topk(NUM_LOGPROBS)
        if (torch.stack(list(_greedy(*rounded, last, num_steps))).gather(1, ids) - values).abs().max() < TOLERANCE / 2:
            logprobs = [list(zip(*step, strict=True)) for step in zip(ids.tolist(), values.tolist(), strict=True)]
            return {"prompt": [*start[0].tolist(), last], "tokens": ids[:, 0].tolist(), "logprobs": logprobs}
    raise LookupError("No last token gives a clear answer.")


def _greedy(model, cache, token, num_steps):
    cache = copy.deepcopy(cache)
    for _ in range(num_steps):
        logits = model(torch.tensor([[token]]), past_key_values=cache, use_cache=True).logits[0, -1]
        token = int(logits.argmax())
        yield logits.float().log_softmax(-1)


def spans_in(folder):
    """Of every model under a test's folder, by their end."""
    return sorted((folder / "state" / FOLDER).glob("*/*-*"), key=lambda span: end_of(span.name))


def negate(entry):
    """Its floats, with a checksum that passes. A CRC is affine, so the form is not needed."""
    data = bytearray(entry.read_bytes())
    before = zlib.crc32(data[HEADER_BYTES:])
    data[HEADER_BYTES + 1 :: 2] = bytes(byte ^ 0x80 for byte in data[HEADER_BYTES + 1 :: 2])
    (checksum,) = struct.unpack_from("<I", data, HEADER_BYTES - 4)
    struct.pack_into("<I", data, HEADER_BYTES - 4, checksum ^ before ^ zlib.crc32(data[HEADER_BYTES:]))
    entry.write_bytes(data)


def error_with_wrong_state(rig, case, entries):
    """How far the first logprobs are from transformers' if these entries are restored wrong."""
    for entry in entries:
        negate(entry)
    top = rig.endpoint.complete(case["prompt"], 1, logprobs=20).logprobs[0]
    forget_in_memory(rig.endpoint)
    for entry in entries:
        negate(entry)
    return max(abs(top.get(token, -99) - right) for token, right in case["logprobs"][0])


def forget_in_memory(endpoint):
    """Needs VLLM_SERVER_DEV_MODE."""
    finish_saves(endpoint, seconds=60)
