"""What the layers of one model share while it loads and runs."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from strata_vllm.checkpoint import Checkpoint
from strata_vllm.experts.host import HostExperts
from strata_vllm.memory.host import HostMemory

# (layer, activations, expert ids, routing weights) to the routed experts' sum
RunExperts = Callable[[int, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


@dataclass
class ModelWeights:
    checkpoint: Checkpoint
    host: HostMemory
    device: torch.device
    expert_layers: list[HostExperts] = field(default_factory=list)  # in the order that they run
    run_experts: RunExperts | None = None  # set by the worker, once every layer is known
