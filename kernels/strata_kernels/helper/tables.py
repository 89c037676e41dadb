"""What a stage knows of a helper's cache. It is all on the stage's device: the helper only follows orders."""

from enum import IntEnum
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from strata_kernels.cache.lookup import BONUS_STEPS, History, Pool


class HelperCounter(IntEnum):
    TAKEN = 0  # pairs
    DECLINED = 1  # pairs whose expert it held, but could not have finished in time
    FILLED_BYTES = 2
    EVICTIONS = 3


TAKEN, DECLINED, FILLED_BYTES, EVICTIONS = (tl.constexpr(counter.value) for counter in HelperCounter)


class HelperLayer(NamedTuple):
    """One layer's view of a helper's cache."""

    pool: Pool
    first_key: int
    # int32: the expert whose slot is partly filled or -1, the pieces that it has, and the most that a step adds
    filling: torch.Tensor
    history: History  # the stage's
    stage_counters: torch.Tensor
    counters: torch.Tensor
    rivals: tuple[torch.Tensor, ...]  # each expert's slot on the stage, and then on each of its other helpers
    matrix_bytes: tuple[int, ...]
    num_layers: int


@triton.jit
def held_elsewhere(rivals: tl.tuple, experts: tl.tensor, is_expert: tl.tensor) -> tl.tensor:
    held = experts < 0
    for rival in tl.static_range(len(rivals)):
        held |= tl.load(rivals[rival] + experts, is_expert, other=-1) >= 0
    return held


@triton.jit
def rank_of(pool: Pool, last_used: tl.tensor, recent_uses: tl.tensor, TOP_K: tl.constexpr) -> tl.tensor:
    """As the stage ranks its own, from the history as it is after the last use."""
    bonus = BONUS_STEPS / TOP_K * tl.load(pool.header + 3).to(tl.float32) * tl.log2(tl.maximum(recent_uses, 1.0))
    return last_used + bonus.to(tl.int64)
