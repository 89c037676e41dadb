"""Sorting a batch's pairs by expert, and summing their results by token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from strata_kernels.host.stopwatch import add_lap

HIT_LANE, MISS_LANE, CPU_LANE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@dataclass(frozen=True)
class PairGroups:
    """Expert e has `pairs[pair_bounds[e]:pair_bounds[e + 1]]`, cut into tiles `tile_bounds[e]` onwards."""

    pairs: torch.Tensor
    pair_bounds: torch.Tensor
    tile_bounds: torch.Tensor
    pairs_per_tile: int


@triton.jit
def count_pairs(ids: tl.tensor, first: tl.tensor, end: tl.tensor, BINS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """How many of `ids[first:end]` name each expert."""
    counts = tl.zeros((BINS,), tl.int32)
    start = tl.cast(first, tl.int32)
    while start < end:
        at = start + tl.arange(0, BLOCK)
        experts = tl.load(ids + at, mask=at < end, other=-1)
        counts += tl.histogram(tl.maximum(experts, 0), BINS, mask=experts >= 0)
        start += BLOCK
    return counts


@triton.jit(do_not_specialize=["num_pairs", "pairs_per_tile"])
def _group(
    ids: tl.tensor,
    num_pairs: tl.int32,
    pairs_per_tile: tl.int32,
    pairs: tl.tensor,
    pair_bounds: tl.tensor,
    tile_bounds: tl.tensor,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    every = tl.arange(0, BINS)
    counts = count_pairs(ids, 0, num_pairs, BINS, BLOCK)
    tl.store(pair_bounds, 0)
    tl.store(tile_bounds, 0)
    tl.store(tile_bounds + 1 + every, tl.cumsum((counts + pairs_per_tile - 1) // pairs_per_tile, 0))
    # Each expert's cursor starts at its first place, and ends as its upper bound.
    tl.store(pair_bounds + 1 + every, tl.cumsum(counts, 0) - counts)
    tl.debug_barrier()
    start = tl.cast(0, tl.int32)
    while start < num_pairs:
        at = start + tl.arange(0, BLOCK)
        experts = tl.load(ids + at, mask=at < num_pairs, other=-1)
        places = tl.atomic_add(pair_bounds + 1 + experts, 1, mask=experts >= 0, sem="relaxed")
        tl.store(pairs + places, at, experts >= 0)
        start += BLOCK


def num_bins(num_experts: int) -> int:
    return max(32, triton.next_power_of_2(num_experts))  # Triton's histogram needs a bin per thread of a warp


def group_pairs(ids: torch.Tensor, num_experts: int, pairs_per_tile: int, out: PairGroups | None = None) -> PairGroups:
    bins, empty = num_bins(num_experts), ids.new_empty
    groups = out or PairGroups(empty(ids.numel()), empty(bins + 1), empty(bins + 1), pairs_per_tile)
    _group[(1,)](
        ids, ids.numel(), pairs_per_tile, groups.pairs, groups.pair_bounds, groups.tile_bounds, bins, 2048, num_warps=16
    )
    return groups


class CpuShare(NamedTuple):
    """The part of a layer that the CPU computed, if any."""

    lanes: torch.Tensor
    num_on_cpu: torch.Tensor
    sums: torch.Tensor  # float32 [tokens, hidden], in mapped host memory


class HelperShare(NamedTuple):
    """The part of a layer that a helper card computed."""

    ids: torch.Tensor  # int32 [tokens, top_k]: -1 where the pair was not the helper's
    sums: torch.Tensor  # float32 [tokens, hidden], in mapped host memory. Rows with no pair of the helper's are stale.


@triton.jit(do_not_specialize_on_alignment=["stopwatch"])
def _combine(
    out: tl.tensor,
    outputs: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    cpu: CpuShare,
    helper_ids: tl.tuple,
    helper_sums: tl.tuple,
    stopwatch: tl.tensor,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if stopwatch is not None:  # noqa: SIM102  (known when compiling, unlike the next)
        if token + tl.program_id(1) == 0:
            add_lap(stopwatch)
    total = tl.zeros((BLOCK,), tl.float32)
    if cpu is not None:
        has_share = tl.load(cpu.num_on_cpu) > 0
        total += tl.load(cpu.sums + token * HIDDEN + at, mask=has_share & (at < HIDDEN), other=0, volatile=True)
    if helper_ids is not None:
        for helper in tl.static_range(len(helper_ids)):
            was_helped = tl.load(helper_ids[helper] + token * TOP_K) >= 0
            for other in tl.static_range(1, TOP_K):
                was_helped |= tl.load(helper_ids[helper] + token * TOP_K + other) >= 0
            row = helper_sums[helper] + token * HIDDEN
            total += tl.load(row + at, mask=was_helped & (at < HIDDEN), other=0, volatile=True)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        expert = tl.load(ids + pair)
        is_ours = expert >= 0
        if cpu is not None:
            is_ours &= tl.load(cpu.lanes + expert, mask=is_ours & has_share, other=HIT_LANE) != CPU_LANE
        weighted = tl.load(outputs + pair * HIDDEN + at, at < HIDDEN).to(tl.float32) * tl.load(weights + pair)
        total += tl.where(is_ours, weighted, 0)
    tl.store(out + token * HIDDEN + at, total, at < HIDDEN)


def combine(
    outputs: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    cpu: CpuShare | None = None,
    stopwatch: torch.Tensor | None = None,
    helpers: Sequence[HelperShare] = (),
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Each token's weighted sum of its pairs' outputs. A running `stopwatch` is stopped, which saves a launch."""
    (num_tokens, top_k), hidden = ids.shape, outputs.shape[1]
    out = outputs.new_empty(num_tokens, hidden) if out is None else out
    helper_ids, helper_sums = zip(*helpers, strict=True) if helpers else (None, None)
    _combine[num_tokens, triton.cdiv(hidden, 512)](
        out, outputs, ids, weights, cpu, helper_ids, helper_sums, stopwatch, hidden, top_k, 512, num_warps=2
    )
    return out
