"""Flash-Next's own state on disk: the sparse index, the n-gram layer's convolution and the recurrent state."""

import json
import shutil
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file

from tests.support.conversations import error_with_wrong_state, long_cases, saving, spans_in
from tests.support.serving import TOLERANCE
from tests.support.tiny_models import tiny_drafted

HAS_GPU = torch.cuda.is_available()
# Attention must leave tokens out. CUDA's top-k takes no smaller budget, and the interpreter no longer prompt.
LENGTH, BUDGET = (4098, 2048) if HAS_GPU else (130, 16)
WORKER = () if HAS_GPU else ("--worker-cls", "tests.support.quick_flash_next.QuickWorker")
FLAGS = ("--max-model-len", str(LENGTH + 100), *WORKER)


def sparse_model(folder):
    config, weights = folder / "config.json", folder / "model.safetensors"
    shutil.copytree(tiny_drafted("qwen4exp").folder, folder)
    changes = {"indexer_budget": BUDGET, "max_position_embeddings": 8192}
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    if HAS_GPU:  # or any half of so many tokens would give much the same answer
        tensors = load_file(weights)
        tensors["model.layers.3.self_attn.q_norm.weight"].mul_(3).add_(2)
        tensors["model.layers.3.self_attn.o_proj.weight"].mul_(4)
        save_file(tensors, weights, {"format": "pt"})
    return folder


def test_two_stages_with_drafts_restore_what_one_saved(tmp_path):
    model = sparse_model(tmp_path / "model")
    (case,) = long_cases(model, LENGTH)
    shared = SimpleNamespace(folder=tmp_path, model=model)

    with saving(shared, None, "--strata-mtp", "off", *FLAGS) as rig:
        assert rig.restores(case) == 0

    with saving(shared, "1", "--strata-draft-tokens", "1", *FLAGS) as rig:
        assert rig.restores(case) > 0.9 * LENGTH
        for layer in ("1.ple", "2.linear_attn", "3.self_attn.indexer.compressed_key_cache"):
            entries = [entry for span in spans_in(tmp_path) for entry in span.glob(f"model.layers.{layer}")]
            assert error_with_wrong_state(rig, case, entries) > TOLERANCE, layer
