"""Add the head's bias to Phi-MoE's logits. vLLM's class loads it, and then leaves it out."""

from typing import Any

import torch
from vllm.model_executor.models.phimoe import PhiMoEForCausalLM

from strata_patches.replace import replace


def apply() -> None:
    @replace(PhiMoEForCausalLM, "compute_logits", expects=("hidden_states",))
    def compute_logits(stock: Any, self: Any, hidden_states: torch.Tensor) -> torch.Tensor:
        return self.logits_processor(self.lm_head, hidden_states, self.lm_head.bias)
