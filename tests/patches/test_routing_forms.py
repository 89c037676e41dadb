"""Each form of routing, as vLLM's models ask for it, against a router of transformers that has that form."""

import importlib
from types import SimpleNamespace

import pytest
import torch
from vllm import platforms
from vllm.model_executor.layers.fused_moe import layer

from strata_patches import routing_forms

EXPERTS, TOKENS, SCALE = 16, 64, 2.5
BIAS = torch.randn(EXPERTS, generator=torch.Generator().manual_seed(1)) / 10
CONFIG = {
    "hidden_size": EXPERTS, "num_experts": EXPERTS, "num_local_experts": EXPERTS, "num_experts_per_tok": 2,
    "n_group": 4, "topk_group": 2, "routed_scaling_factor": SCALE, "route_scale": SCALE, "norm_topk_prob": True,
    "moe_norm_min": 1e-12, "router_jitter_noise": 0.01, "input_jitter_noise": 0, "expert_selection_fn": "sigmoid",
}  # fmt: skip
PLAIN = {
    "top_k": 2, "global_num_experts": EXPERTS, "renormalize": True, "use_grouped_topk": False,
    "scoring_func": "softmax", "custom_routing_function": None, "routed_scaling_factor": 1.0,
    "e_score_correction_bias": None,
}  # fmt: skip
RAW, SIGMOID, SCALED = {"renormalize": False}, {"scoring_func": "sigmoid"}, {"routed_scaling_factor": SCALE}
BIASED, GROUPED = {"e_score_correction_bias": BIAS}, {"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2}
# By name: transformers' router, its settings, and vLLM's.
FORMS = {
    "softmax": ("olmoe.OlmoeTopKRouter", {}, {}),
    "softmax, raw": ("olmoe.OlmoeTopKRouter", {"norm_topk_prob": False}, RAW),
    "softmax of the chosen": ("granitemoe.GraniteMoeTopKRouter", {}, {}),
    "softmax, biased": ("ernie4_5_moe.Ernie4_5_MoeTopKRouter", {}, BIASED),
    "softmax, scaled": ("deepseek_v2.DeepseekV2TopkRouter", {"topk_method": "greedy"}, RAW | SCALED),
    "softmax, grouped": (
        "deepseek_v2.DeepseekV2TopkRouter",
        {"topk_method": "group_limited_greedy"},
        RAW | SCALED | GROUPED,
    ),
    "sigmoid": ("cohere2_moe.Cohere2MoeTopKRouter", {}, SIGMOID),
    "sigmoid, raw": ("cohere2_moe.Cohere2MoeTopKRouter", {"norm_topk_prob": False}, SIGMOID | RAW),
    "sigmoid, biased": ("minimax_m2.MiniMaxM2TopKRouter", {}, SIGMOID | BIASED),
    "sigmoid, biased and scaled": ("afmoe.AfmoeTokenChoiceRouter", {}, SIGMOID | BIASED | SCALED),
    "sigmoid, scaled": ("afmoe.AfmoeTokenChoiceRouter", {}, SIGMOID | SCALED),
    "sigmoid, grouped": ("glm4_moe.Glm4MoeTopkRouter", {}, SIGMOID | BIASED | SCALED | GROUPED),
    "sigmoid, grouped, raw": (
        "glm4_moe.Glm4MoeTopkRouter",
        {"norm_topk_prob": False},
        SIGMOID | BIASED | SCALED | GROUPED | RAW,
    ),
    "Phi's function": (
        "phimoe.PhimoeTopKRouter",
        {},
        RAW | {"custom_routing_function": "phimoe.phimoe_routing_function"},
    ),
    "Cohere's function": (
        "cohere2_moe.Cohere2MoeTopKRouter",
        {},
        {"custom_routing_function": "cohere2_moe.token_choice_with_bias"},
    ),
}


def by_expert(weights, ids):
    return torch.zeros(TOKENS, EXPERTS).scatter(1, ids.long().cpu(), weights.float().cpu())


@torch.no_grad()
def transformers_routing(name, settings, logits, bias):
    family, kind = name.split(".")
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    router = getattr(module, kind)(SimpleNamespace(**CONFIG | settings)).eval()
    for part, values in router.state_dict().items():
        values.copy_(bias if "bias" in part else torch.eye(EXPERTS))
    extra = [bias] if family in ("afmoe", "minimax_m2") else []
    return by_expert(*router(logits[None] if family == "afmoe" else logits, *extra)[1:])


@pytest.mark.parametrize("form", FORMS)
def test_routing_matches_transformers(form, device, monkeypatch):
    name, settings, ours = FORMS[form]
    logits = torch.randn(TOKENS, EXPERTS, generator=torch.Generator().manual_seed(0))
    right = transformers_routing(name, settings, logits, ours.get("e_score_correction_bias", torch.zeros(EXPERTS)))
    ours = PLAIN | {key: value.to(device) if value is BIAS else value for key, value in ours.items()}
    if function := ours["custom_routing_function"]:
        family, function = function.split(".")
        function = getattr(importlib.import_module(f"vllm.model_executor.models.{family}"), function)
        ours["custom_routing_function"] = torch.compiler.set_stance("force_eager")(function)
    monkeypatch.setattr(platforms.current_platform, "is_cpu", lambda: device.type == "cpu")
    monkeypatch.setattr(layer, "create_fused_moe_router", layer.create_fused_moe_router)
    routing_forms.apply()

    routed = layer.create_fused_moe_router(**ours)._compute_routing(logits.to(device), logits.to(device), torch.int32)

    torch.testing.assert_close(by_expert(*routed), right, atol=1e-5, rtol=1e-4)
