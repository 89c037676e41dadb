"""Guessing a layer's experts one layer early, so that the disk can start on them."""

from collections.abc import Sequence

import torch
from torch.nn import functional


def find_router(model: torch.nn.Module, experts_name: str, shape: tuple[int, int]) -> torch.Tensor | None:
    """vLLM's models keep it beside the experts, as `gate` or `router`."""
    block = model.get_submodule(experts_name.rpartition(".experts")[0])
    weight = getattr(getattr(block, "gate", getattr(block, "router", None)), "weight", None)
    return weight if weight is not None and tuple(weight.shape) == shape else None


def guess_experts(
    routers: Sequence[torch.Tensor | None], layer: int, x: torch.Tensor, top_k: int
) -> torch.Tensor | None:
    """The layer's router on the input of the layer before: every token's first choice, then their second, and so on."""
    if layer >= len(routers) or (router := routers[layer]) is None:
        return None
    return functional.linear(x.to(router.dtype), router).topk(top_k).indices.T.contiguous().flatten()
