"""A layer of routed experts with no GPU."""

from collections.abc import Sequence

import torch

from strata_kernels import reference
from strata_vllm.experts.host import HostExperts


class CpuExperts:
    def __init__(self, layers: Sequence[HostExperts]) -> None:
        self._layers = layers
        self.num_pairs = 0

    def __call__(self, layer: int, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        self.num_pairs += int((ids >= 0).sum())
        return reference.experts(self._layers[layer].blocks, x, ids, weights)
