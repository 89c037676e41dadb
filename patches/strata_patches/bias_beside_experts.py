"""Load a router's bias that a checkpoint keeps among the experts. vLLM's loader of experts drops it."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from strata_patches.replace import replace

BIAS = "e_score_correction_bias"


def apply() -> None:
    @replace(MoERunner, "load_weights", expects=("weights",))
    def load_weights(stock: Any, self: Any, weights: Iterable[tuple[str, torch.Tensor]]) -> Iterator[str]:
        for name, values in weights:
            if name == BIAS:
                self.router.e_score_correction_bias.data.copy_(values)
                yield f"router.{BIAS}"
            else:
                yield from stock(self, [(name, values)])
