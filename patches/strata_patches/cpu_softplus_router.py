"""With no GPU, route by the root of a softplus with plain torch. vLLM calls C++ kernels that only its CPU build has."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.router import cpu_router

from strata_patches.replace import replace


def apply() -> None:
    @replace(cpu_router, "_sqrtsoftplus_bias_topk", expects=("router_logits", "input_ids", "hash_indices_table"))
    def route(stock: Any, **given: Any) -> tuple[torch.Tensor, torch.Tensor]:
        scores = torch.nn.functional.softplus(given["router_logits"].float()).sqrt()
        if (table := given["hash_indices_table"]) is not None:
            ids = table[given["input_ids"]].long()
        else:
            ids = (scores + given["e_score_correction_bias"]).topk(given["top_k"]).indices
        weights = scores.gather(1, ids)
        return weights / weights.sum(1, keepdim=True) * given["routed_scaling_factor"], ids.int()
