"""Families that route otherwise than Qwen, from safetensors, against transformers."""

import pytest
import torch

from tests.support import tiny_models
from tests.support.serving import check_answers, serving
from tests.support.tiny_models import END_OF_TEXT, HIDDEN, NUM_EXPERTS, VOCAB, tiny_model

COMMON = {
    "vocab_size": VOCAB, "hidden_size": HIDDEN, "num_hidden_layers": 2, "num_attention_heads": 2,
    "intermediate_size": 64, "num_key_value_heads": 2, "max_position_embeddings": 256, "tie_word_embeddings": False,
    "pad_token_id": None, "bos_token_id": END_OF_TEXT, "eos_token_id": END_OF_TEXT,
}  # fmt: skip
FAMILIES = {
    "ernie4_5_moe": {
        "moe_num_experts": NUM_EXPERTS, "moe_k": 2, "moe_intermediate_size": 64, "moe_layer_start_index": 0,
    },
    "glm4_moe": {
        "n_routed_experts": NUM_EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "n_group": 4,
        "topk_group": 1, "routed_scaling_factor": 2.5, "first_k_dense_replace": 0, "head_dim": 64,
    },
    "minimax_m2": {
        "num_local_experts": NUM_EXPERTS, "num_experts_per_tok": 2, "head_dim": 64, "rotary_dim": 64,
        "scoring_func": "sigmoid", "use_routing_bias": True,
    },
    "olmoe": {"num_experts": NUM_EXPERTS, "num_experts_per_tok": 2, "norm_topk_prob": False},
}  # fmt: skip


@torch.no_grad()
def write_model(family, folder):
    """Returns transformers' answers. The bias is so large that rounding cannot change what it chooses."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **COMMON | FAMILIES[family]))
    generator, parameters = torch.Generator().manual_seed(0), dict(model.named_parameters())
    for name, values in model.state_dict().items():
        if name.endswith("e_score_correction_bias"):
            values.copy_(4.0 ** (torch.randperm(NUM_EXPERTS, generator=generator) - 10).clamp(min=-1) * 2)
        elif name in parameters:
            values.copy_(tiny_models._values(name, values, model.config, generator))
    model.bfloat16().save_pretrained(folder)
    AutoTokenizer.from_pretrained(tiny_model("qwen3moe").folder).save_pretrained(folder)
    return tiny_models._reference(type(model).from_pretrained(folder, dtype=torch.float32), [12, 40], num_steps=3)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_match_transformers(family, device, tmp_path):
    cases = write_model(family, tmp_path / "model")
    flags = ["--strata-gpus", "0:4GiB"] if device.type == "cuda" else []

    with serving(tmp_path / "model", tmp_path, *flags) as (_, endpoint):
        print(f"{family}: worst logprob difference {check_answers(endpoint, cases, 3):.3f}")
