"""Splitting a layer's pairs between a stage and a helper. Each sees the other's pairs as padding."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from strata_kernels.cache.lookup import CLOCK, HALF_LIFE_STEPS, History, Pool
from strata_kernels.experts.grouping import count_pairs, num_bins
from strata_kernels.helper.tables import DECLINED, TAKEN, HelperLayer, held_elsewhere, rank_of


class Prices(NamedTuple):
    """Float32 seconds, for one kind of expert and one size of step."""

    helper: torch.Tensor  # for a round trip, for each token of it, and for each tile; then the stage's for each token
    stage: torch.Tensor  # [experts + 1]: for that many misses


@triton.jit
def _in_time(
    offered: tl.tensor, tiles: tl.tensor, num_misses: tl.tensor, num_tokens: tl.tensor, prices: Prices
) -> tl.tensor:
    """Those that the helper finishes no later than the stage would. `num_misses` includes all that are offered."""
    finish = tl.load(prices.helper) + num_tokens * tl.load(prices.helper + 1)
    finish += tl.cumsum(tl.where(offered, tiles, 0), 0) * tl.load(prices.helper + 2)
    left_before = num_misses + 1 - tl.cumsum(offered.to(tl.int32), 0)
    taken = offered & (finish <= tl.load(prices.stage + left_before, offered, other=0))
    saved = tl.load(prices.stage + num_misses) - tl.load(prices.stage + num_misses - tl.sum(taken.to(tl.int32)))
    return taken & (saved >= num_tokens * tl.load(prices.helper + 3))


@triton.jit(do_not_specialize=["num_tokens", "pairs_per_tile", "first_key", "is_agreed", "num_layers"])
def _deal(
    ids: tl.tensor,
    stage_ids: tl.tensor,
    helper_ids: tl.tensor,
    taken_slots: tl.tensor,
    num_tokens: tl.int32,
    pairs_per_tile: tl.int32,
    prices: Prices,
    agreed: tl.tensor,
    is_agreed: tl.int32,
    pool: Pool,
    first_key: tl.int32,
    filling: tl.tensor,
    history: History,
    stage_counters: tl.tensor,
    counters: tl.tensor,
    rivals: tl.tuple,
    num_layers: tl.int32,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    experts, num_pairs = tl.arange(0, BINS), num_tokens * TOP_K
    is_expert = experts < EXPERTS
    now = tl.load(stage_counters + CLOCK) + 1  # the stage's look-up follows
    slots = tl.load(pool.slot_of + first_key + experts, is_expert, other=-1)
    doubled = (slots >= 0) & (tl.load(rivals[0] + experts, is_expert, other=-1) >= 0)
    idle_steps = (now - tl.load(history.last_used + experts, is_expert, other=0)).to(tl.float32) / num_layers
    recent_uses = tl.load(history.recent_uses + experts, is_expert, other=0) * tl.exp2(-idle_steps / HALF_LIFE_STEPS)
    uses = tl.load(history.uses + experts, is_expert, other=0)
    counts = count_pairs(ids, 0, num_pairs, BINS, BLOCK)
    missed = (counts > 0) & ~held_elsewhere(rivals, experts, is_expert)
    offered = missed & (slots >= 0) & (experts != tl.load(filling))
    if is_agreed != 0:
        taken = offered & (tl.load(agreed + experts, is_expert, other=0) != 0)
    else:
        tiles = (counts + pairs_per_tile - 1) // pairs_per_tile
        taken = _in_time(offered, tiles, tl.sum(missed.to(tl.int32)), num_tokens, prices)
    tl.store(taken_slots + experts, tl.where(taken, slots, -1), is_expert)
    tl.debug_barrier()

    start = tl.cast(0, tl.int32)
    while start < num_pairs:
        at = start + tl.arange(0, BLOCK)
        routed = tl.load(ids + at, mask=at < num_pairs, other=-1)
        is_taken = tl.load(taken_slots + routed, mask=routed >= 0, other=-1) >= 0
        tl.store(stage_ids + at, tl.where(is_taken, -1, routed), at < num_pairs)
        tl.store(helper_ids + at, tl.where(is_taken, routed, -1), at < num_pairs)
        start += BLOCK

    pairs = counts.to(tl.int64)
    tally = tl.sum(tl.where(taken, pairs, tl.where(offered, pairs << 32, 0)))
    tl.atomic_add(counters + TAKEN, tally & 0x7FFFFFFF, sem="relaxed")
    tl.atomic_add(counters + DECLINED, tally >> 32, sem="relaxed")
    noted = taken & (is_agreed == 0)
    tl.store(pool.ranks + slots, rank_of(pool, now, recent_uses + 1, TOP_K), noted)
    tl.store(history.last_used + experts, now, noted)
    tl.store(history.recent_uses + experts, recent_uses + 1, noted)
    tl.store(history.uses + experts, uses + 1, noted)
    # What the stage has fetched for itself, such as a declined expert, frees its slot here.
    tl.store(pool.slot_of + first_key + experts, -1, doubled)
    tl.store(pool.key_in + slots, -1, doubled)
    tl.store(pool.ranks + slots, -1, doubled)


class Split(NamedTuple):
    """int32 [tokens, top_k], with -1 for the pairs of the other side."""

    stage_ids: torch.Tensor
    helper_ids: torch.Tensor


class Terms(NamedTuple):
    """How a step's experts are chosen: by their price, or as was agreed before it was routed."""

    prices: Prices
    pairs_per_tile: int
    agreed: torch.Tensor  # int32 [experts]
    is_agreed: bool  # then the caches learn nothing from the step


def deal(layer: HelperLayer, ids: torch.Tensor, terms: Terms, taken_slots: torch.Tensor) -> Split:
    """Before the stage's look-up. `taken_slots`, int32 [experts], gets the slot of each expert taken, or -1."""
    (num_tokens, top_k), num_experts = ids.shape, len(taken_slots)
    split = Split(torch.empty_like(ids), torch.empty_like(ids))
    _deal[(1,)](
        ids, *split, taken_slots, num_tokens, terms.pairs_per_tile, terms.prices, terms.agreed, int(terms.is_agreed),
        layer.pool, layer.first_key, layer.filling, layer.history, layer.stage_counters, layer.counters, layer.rivals,
        layer.num_layers, top_k, num_experts, num_bins(num_experts), 512, num_warps=16,
    )  # fmt: skip
    return split
