"""Sorting a batch's pairs by expert, and summing their results by token."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from strata_kernels.early_start import early, wait_for_inputs
from strata_kernels.host.stopwatch import add_lap, now

HIT_LANE, MISS_LANE, CPU_LANE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
SHORT_TILE_PAIRS, LONG_TILE_PAIRS = 32, 128  # in short prompts, and in long ones


class PairGroups(NamedTuple):
    """Expert e has `pairs[pair_bounds[e]:pair_bounds[e + 1]]`, cut into tiles `tile_bounds[e]` onwards. All int32."""

    pairs: torch.Tensor
    pair_bounds: torch.Tensor
    tile_bounds: torch.Tensor
    listed: torch.Tensor  # a count, then the experts that have pairs
    pairs_per_tile: int

    @classmethod
    def empty(cls, ids: torch.Tensor, num_experts: int, pairs_per_tile: int = SHORT_TILE_PAIRS) -> "PairGroups":
        bounds = [ids.new_empty(num_bins(num_experts) + 1) for _ in range(3)]
        return cls(ids.new_empty(ids.numel()), bounds[0], bounds[1], bounds[2], pairs_per_tile)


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


@triton.jit
def sort_pairs(ids: tl.tensor, num_pairs: tl.tensor, out: PairGroups, BINS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    every = tl.arange(0, BINS)
    counts = count_pairs(ids, 0, num_pairs, BINS, BLOCK)
    # Each expert's cursor starts at its first place, and ends as its upper bound.
    tl.store(out.pair_bounds + 1 + every, tl.cumsum(counts, 0) - counts)
    tl.debug_barrier()
    start = tl.cast(0, tl.int32)
    while start < num_pairs:
        at = start + tl.arange(0, BLOCK)
        experts = tl.load(ids + at, mask=at < num_pairs, other=-1)
        places = tl.atomic_add(out.pair_bounds + 1 + experts, 1, mask=experts >= 0, sem="relaxed")
        tl.store(out.pairs + places, at, experts >= 0)
        start += BLOCK
    tl.store(out.pair_bounds, 0)
    tl.store(out.tile_bounds, 0)
    tl.store(out.tile_bounds + 1 + every, tl.cumsum((counts + out.pairs_per_tile - 1) // out.pairs_per_tile, 0))
    list_experts(out.listed, counts > 0)


@triton.jit
def list_experts(listed: tl.tensor, is_member: tl.tensor) -> None:
    """A count, then the members."""
    experts, places = tl.arange(0, is_member.shape[0]), tl.cumsum(is_member.to(tl.int32), 0)
    tl.store(listed + places, experts, is_member)
    tl.store(listed + 0 * experts, places, experts == is_member.shape[0] - 1)


@triton.jit(do_not_specialize=["num_pairs"])
def _group(ids: tl.tensor, num_pairs: tl.int32, out: PairGroups, BINS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    sort_pairs(ids, num_pairs, out, BINS, BLOCK)


def num_bins(num_experts: int) -> int:
    return max(32, triton.next_power_of_2(num_experts))  # Triton's histogram needs a bin per thread of a warp


def group_pairs(ids: torch.Tensor, num_experts: int, pairs_per_tile: int, out: PairGroups | None = None) -> PairGroups:
    groups = out or PairGroups.empty(ids, num_experts, pairs_per_tile)
    _group[(1,)](ids, ids.numel(), groups, num_bins(num_experts), 2048, num_warps=16)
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


class SharedShare(NamedTuple):
    """What a layer's shared expert adds."""

    outputs: torch.Tensor  # [tokens, hidden]
    weights: torch.Tensor  # float32 [tokens]


@triton.jit(do_not_specialize_on_alignment=["stopwatch"])
def _combine(
    out: tl.tensor,
    outputs: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    cpu: CpuShare,
    helper_ids: tl.tuple,
    helper_sums: tl.tuple,
    shared: SharedShare,
    stopwatch: tl.tensor,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    wait_for_inputs(EARLY)
    token, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    ended, total = now(), tl.zeros((BLOCK,), tl.float32)
    if cpu is not None:
        has_share = tl.load(cpu.num_on_cpu) > 0
        from_cpu = tl.load(cpu.sums + token * HIDDEN + at, mask=has_share & (at < HIDDEN), other=0, volatile=True)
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
    if shared is not None:
        total += tl.load(shared.outputs + token * HIDDEN + at, at < HIDDEN) * tl.load(shared.weights + token)
    if cpu is not None:  # last, since it comes over the link
        total += from_cpu
    tl.store(out + token * HIDDEN + at, total, at < HIDDEN)
    if stopwatch is not None:  # noqa: SIM102  (known when compiling, unlike the next)
        if token + tl.program_id(1) == 0:
            add_lap(stopwatch, ended)


def combine(
    outputs: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    cpu: CpuShare | None = None,
    stopwatch: torch.Tensor | None = None,
    helpers: Sequence[HelperShare] = (),
    out: torch.Tensor | None = None,
    shared: SharedShare | None = None,
) -> torch.Tensor:
    """Each token's weighted sum of its pairs' outputs. A running `stopwatch` is stopped, which saves a launch."""
    (num_tokens, top_k), hidden = ids.shape, outputs.shape[1]
    out = outputs.new_empty(num_tokens, hidden) if out is None else out
    helper_ids, helper_sums = zip(*helpers, strict=True) if helpers else (None, None)
    _combine[num_tokens, triton.cdiv(hidden, 512)](
        out, outputs, ids, weights, cpu, helper_ids, helper_sums, shared, stopwatch, hidden, top_k, 512,
        **early(out.device), num_warps=4,
    )  # fmt: skip
    return out
