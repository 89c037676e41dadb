"""The experts' kernels are the slowest to compile, and a model's header is enough to name them."""

from collections.abc import Iterable

import torch

from strata_kernels.cache.lookup import Placement
from strata_kernels.experts.compute import ExpertPass
from strata_kernels.experts.grouping import LONG_TILE_PAIRS, SHORT_TILE_PAIRS, PairGroups, group_pairs
from strata_kernels.int8 import experts as int8_experts
from strata_kernels.int8 import product
from strata_vllm.engine.warmup.compilers import Compilers
from strata_vllm.experts.host import HostExperts
from strata_vllm.layers.weights import ModelWeights


def start_compiling(compilers: Compilers, weights: ModelWeights, layers: range, dtype: torch.dtype) -> None:
    """Call before the weights load, which then goes on beside it."""
    gguf, quantized, known = weights.checkpoint.gguf, weights.checkpoint.quantized, []
    activations = weights.checkpoint.spec.activations
    if gguf:
        known = [HostExperts.in_gguf(each, activations[i]) for i, each in gguf.experts.items() if i in layers]
    elif quantized:
        known = [
            HostExperts.repacked(each, activations[i]) for i in layers if (each := quantized.experts.get((False, i)))
        ]
    if known:
        with compilers.rehearsing():
            launch_each(known, weights.checkpoint.spec.top_k, dtype, weights.device)
        compilers.start(ram_to_leave=weights.checkpoint.spec.expert_bytes)


def launch_each(layers: Iterable[HostExperts], top_k: int, dtype: torch.dtype, device: torch.device) -> None:
    """For a rehearsal only: the experts have no addresses."""
    for shape, num_experts in dict.fromkeys((layer.shape, layer.num_experts) for layer in layers):
        placement = Placement.empty(num_experts, device)
        for num_tokens in (1, 2):
            x = torch.zeros(num_tokens, shape.hidden, dtype=dtype, device=device)
            ids = torch.zeros(num_tokens, top_k, dtype=torch.int32, device=device)
            work = ExpertPass(shape, x, ids, placement.addresses)
            work.run_decode(PairGroups.empty(ids, num_experts), placement.hits)
        for pairs_per_tile in (SHORT_TILE_PAIRS, LONG_TILE_PAIRS):
            work.run_range(group_pairs(ids, num_experts, pairs_per_tile), range(num_experts))
        if product.is_possible(device, dtype) and int8_experts.covers(shape):
            work = int8_experts.Int8Pass(shape, x, ids, placement.addresses)
            work.run_range(group_pairs(ids, num_experts, LONG_TILE_PAIRS), range(num_experts))
