"""Lines a short prompt's experts up, so that its misses can pass through a small buffer in rounds.

An expert's *place* in the line stands in for its number. The misses come first, and so a round is a range of places.
Rounds land in the buffer's two halves in turn. The host does not know how many have experts, and launches them all.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from strata_kernels.cache.lookup import LayerLookup, number_members
from strata_kernels.experts.grouping import CPU_LANE, MISS_LANE, PairGroups, num_bins, sort_pairs


class Line(NamedTuple):
    ids: torch.Tensor  # int32 [tokens, top_k]: places, or -1 where the card does not compute the pair
    addresses: torch.Tensor  # int64 [3, places]
    places: torch.Tensor  # int32 [experts]
    rounds: torch.Tensor  # int32 [rounds, over `size`]: a count, then the experts to fetch
    hits: PairGroups  # by place. The misses have no tiles here.
    miss_bounds: torch.Tensor  # as `hits.tile_bounds`, for the misses alone

    @classmethod
    def empty(cls, ids: torch.Tensor, num_experts: int, size: int) -> "Line":
        """`size` experts fit half of the buffer."""
        hits = PairGroups.empty(ids, num_experts)
        rounds = ids.new_empty(triton.cdiv(num_experts, size), size // 4 * 4 + 4)  # Triton wants each row aligned
        addresses, places = ids.new_empty(3, num_experts, dtype=torch.int64), ids.new_empty(num_experts)
        return cls(torch.empty_like(ids), addresses, places, rounds, hits, torch.empty_like(hits.tile_bounds))

    @property
    def misses(self) -> PairGroups:
        return self.hits._replace(tile_bounds=self.miss_bounds)


@triton.jit(do_not_specialize=["num_pairs", "buffer", "size", "round_stride"], do_not_specialize_on_alignment=["slots"])
def _line_up(
    out_ids: tl.tensor,
    out_addresses: tl.tensor,
    places: tl.tensor,
    rounds: tl.tensor,
    groups: PairGroups,
    miss_bounds: tl.tensor,
    ids: tl.tensor,
    num_pairs: tl.int32,
    lanes: tl.tensor,
    slots: tl.tensor,
    addresses: tl.tensor,
    buffer: tl.int64,
    size: tl.int32,
    round_stride: tl.int32,
    matrix_bytes: tl.tuple,
    EXPERTS: tl.constexpr,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    experts = tl.arange(0, BINS)
    is_expert = experts < EXPERTS
    lane = tl.load(lanes + experts, mask=is_expert, other=CPU_LANE)
    missed = lane == MISS_LANE
    place, num_missed = number_members(is_expert, missed), tl.sum(missed.to(tl.int32))
    tl.store(places + experts, tl.where(lane == CPU_LANE, -1, place), is_expert)
    tl.store(rounds + place // size * round_stride + 1 + place % size, experts, missed)
    left = tl.maximum(num_missed - experts * size, 0)
    tl.store(rounds + experts * round_stride, tl.minimum(left, size), experts * size < EXPERTS)

    lands = missed & (tl.load(slots + experts, mask=missed, other=0) < 0)
    landing = buffer + (place % (2 * size)).to(tl.int64) * (matrix_bytes[0] + matrix_bytes[1] + matrix_bytes[2])
    for matrix in tl.static_range(3):
        in_slot = tl.load(addresses + matrix * EXPERTS + experts, mask=is_expert & ~lands, other=0)
        tl.store(addresses + matrix * EXPERTS + experts, landing, lands)
        tl.store(out_addresses + matrix * EXPERTS + place, tl.where(lands, landing, in_slot), is_expert)
        landing += matrix_bytes[matrix]
    tl.debug_barrier()

    start = tl.cast(0, tl.int32)
    while start < num_pairs:
        at = start + tl.arange(0, BLOCK)
        chosen = tl.load(ids + at, mask=at < num_pairs, other=-1)
        tl.store(out_ids + at, tl.load(places + chosen, mask=chosen >= 0, other=-1), at < num_pairs)
        start += BLOCK
    tl.debug_barrier()
    sort_pairs(out_ids, num_pairs, groups, BINS, BLOCK)
    tl.debug_barrier()

    ends, first_hit = tl.load(groups.tile_bounds + 1 + experts), tl.load(groups.tile_bounds + num_missed)
    tl.debug_barrier()
    tl.store(miss_bounds, 0)
    tl.store(miss_bounds + 1 + experts, tl.minimum(ends, first_hit))
    tl.store(groups.tile_bounds, first_hit)
    tl.store(groups.tile_bounds + 1 + experts, tl.maximum(ends, first_hit))


def line_up(out: Line, lookup: LayerLookup, ids: torch.Tensor, buffer: int, size: int) -> None:
    """Right after the look-up of `ids`, whose misses with no slot get their addresses in `buffer` here."""
    placement, num_experts = lookup.placement, len(out.places)
    _line_up[(1,)](
        *out, ids, ids.numel(), placement.lanes, lookup.slots, placement.addresses, buffer, size, out.rounds.stride(0),
        lookup.matrix_bytes, num_experts, num_bins(num_experts), 2048, num_warps=16,
    )  # fmt: skip
