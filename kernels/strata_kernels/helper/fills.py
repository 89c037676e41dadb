"""Filling a helper's slots with the warmest experts that no card holds, while its link is idle.

After each layer the helper copies as many pieces of one of that layer's experts as cross in the next layer's dense
work. On a slow link an expert takes many steps. The copy is on the stream that computes, so a slot may be dealt work as
soon as its last piece has been ordered.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from strata_kernels.cache.lookup import NEVER, WINDOW, History, Pool
from strata_kernels.experts.grouping import HIT_LANE, MISS_LANE, num_bins
from strata_kernels.helper.tables import EVICTIONS, FILLED_BYTES, HelperLayer, held_elsewhere, rank_of

NUM_PROGRAMS = 32
PIECE_BYTES = tl.constexpr(4096)  # of each of the three matrices
ORDER_SIZE = 4  # int64: the expert, its slot's address, and the first and the end of its pieces
JOB_SIZE = 8  # int64: an order, and then where its expert's matrices lie


class RamWatch(NamedTuple):
    """For a layer whose experts are partly on disk. RAM keeps those that the stage last missed."""

    lanes: torch.Tensor  # of the stage's look-up. The host locates every expert that is not a hit.
    tally: torch.Tensor  # int64: the layer's misses so far, and for how many of them an expert is taken to stay in RAM
    missed_at: torch.Tensor  # int64 [experts]: that count at each expert's last miss, or 0


@triton.jit
def _probably_in_ram(ram: RamWatch, experts: tl.tensor, is_expert: tl.tensor) -> tl.tensor:
    missed = tl.load(ram.lanes + experts, is_expert, other=HIT_LANE) != HIT_LANE
    num_misses = tl.load(ram.tally) + tl.sum(missed.to(tl.int64))
    missed_at = tl.where(missed, num_misses, tl.load(ram.missed_at + experts, is_expert, other=0))
    tl.debug_barrier()
    tl.store(ram.tally, num_misses)
    tl.store(ram.missed_at + experts, num_misses, missed)
    return (missed_at > 0) & (num_misses - missed_at <= tl.load(ram.tally + 1))


@triton.jit(do_not_specialize=["first_key"])
def _order_fill(
    order: tl.tensor,
    pool: Pool,
    first_key: tl.int32,
    filling: tl.tensor,
    history: History,
    counters: tl.tensor,
    rivals: tl.tuple,
    ram: RamWatch,
    MATRIX_BYTES: tl.constexpr,
    PIECES: tl.constexpr,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    BINS: tl.constexpr,
) -> None:
    experts, offsets = tl.arange(0, BINS), tl.arange(0, WINDOW)
    is_expert = experts < EXPERTS
    last_used = tl.load(history.last_used + experts, is_expert, other=0)
    wanted = (last_used > 0) & ~held_elsewhere(rivals, experts, is_expert)
    wanted &= tl.load(pool.slot_of + first_key + experts, is_expert, other=0) < 0
    if ram is not None:
        wanted &= _probably_in_ram(ram, experts, is_expert)
    ranks = rank_of(pool, last_used, tl.load(history.recent_uses + experts, is_expert, other=0), TOP_K)
    warmest = tl.max(tl.where(wanted, ranks * BINS + experts, 0))

    num_slots, hand = tl.load(pool.header + 1).to(tl.int32), tl.load(pool.header + 2).to(tl.int32)
    size = tl.maximum(num_slots, 1)
    held_ranks = tl.load(pool.ranks + (hand + offsets) % size, mask=offsets < num_slots, other=0)
    coldest = tl.min(tl.where(offsets < num_slots, (held_ranks + 1) * WINDOW + offsets, NEVER))

    expert, first, pace = tl.load(filling), tl.load(filling + 1), tl.load(filling + 2)
    slot = tl.load(pool.slot_of + first_key + expert, mask=expert >= 0, other=-1)  # it may have been lost since
    begins = (slot < 0) & (pace > 0) & (warmest > 0) & (warmest // BINS >= coldest // WINDOW)
    expert, first = tl.where(begins, (warmest % BINS).to(tl.int32), expert), tl.where(begins, 0, first)
    slot = tl.where(begins, (hand + (coldest % WINDOW).to(tl.int32)) % size, slot)
    end = tl.where(slot >= 0, tl.minimum(first + pace, PIECES), first)
    evicted = tl.load(pool.key_in + slot, mask=begins, other=-1)
    tl.debug_barrier()

    tl.store(pool.header + 2, (hand + WINDOW - 1) % size)
    tl.store(pool.slot_of + evicted, -1, evicted >= 0)
    tl.store(pool.slot_of + first_key + expert, slot, begins)
    tl.store(pool.key_in + slot, first_key + expert, begins)
    tl.store(pool.ranks + slot, warmest // BINS, begins)
    tl.store(filling, tl.where((slot >= 0) & (end < PIECES), expert, -1))
    tl.store(filling + 1, end)
    if ram is not None:
        is_unlisted = tl.load(ram.lanes + expert, mask=end > first, other=MISS_LANE) == HIT_LANE
        tl.store(ram.lanes + expert, MISS_LANE, is_unlisted)
    tl.store(order, expert)
    tl.store(
        order + 1, tl.load(pool.header) + slot.to(tl.int64) * (MATRIX_BYTES[0] + MATRIX_BYTES[1] + MATRIX_BYTES[2])
    )
    tl.store(order + 2, first)
    tl.store(order + 3, end)
    num_bytes = tl.cast(0, tl.int32)
    for matrix in tl.static_range(3):
        num_bytes += tl.minimum(end * PIECE_BYTES, MATRIX_BYTES[matrix])
        num_bytes -= tl.minimum(first * PIECE_BYTES, MATRIX_BYTES[matrix])
    tl.atomic_add(counters + FILLED_BYTES, num_bytes.to(tl.int64), sem="relaxed")
    tl.atomic_add(counters + EVICTIONS, (evicted >= 0).to(tl.int64), sem="relaxed")


@triton.jit(do_not_specialize_on_alignment=["located"])
def _take_order(job: tl.tensor, order: tl.tensor, located: tl.tensor, EXPERTS: tl.constexpr) -> None:
    """One warp reads it for all. Host memory is not cached, so each warp's read would cross the link by itself."""
    at = tl.arange(0, 4)
    fields = tl.load(order + at, volatile=True)
    expert = tl.sum(tl.where(at == 0, fields, 0))
    tl.store(job + at, fields)
    tl.store(job + 4 + at, tl.load(located + at * EXPERTS + expert, (at < 3) & (expert >= 0), other=0, volatile=True))


@triton.jit
def _fill(job: tl.tensor, MATRIX_BYTES: tl.constexpr) -> None:
    WORDS: tl.constexpr = PIECE_BYTES // 4
    target, gate, up, down = tl.load(job + 1), tl.load(job + 4), tl.load(job + 5), tl.load(job + 6)
    piece, end = tl.load(job + 2).to(tl.int32) + tl.program_id(0), tl.load(job + 3).to(tl.int32)
    while piece < end:
        at = piece * WORDS + tl.arange(0, WORDS)
        # All three loads are under way before the first store waits for one.
        gates = tl.load(_words(gate) + at, at < MATRIX_BYTES[0] // 4)
        ups = tl.load(_words(up) + at, at < MATRIX_BYTES[1] // 4)
        downs = tl.load(_words(down) + at, at < MATRIX_BYTES[2] // 4)
        tl.store(_words(target) + at, gates, at < MATRIX_BYTES[0] // 4)
        tl.store(_words(target + MATRIX_BYTES[0]) + at, ups, at < MATRIX_BYTES[1] // 4)
        tl.store(_words(target + MATRIX_BYTES[0] + MATRIX_BYTES[1]) + at, downs, at < MATRIX_BYTES[2] // 4)
        piece += tl.num_programs(0)


@triton.jit
def _words(address: tl.tensor) -> tl.tensor:
    return tl.multiple_of(address.to(tl.pointer_type(tl.int32)), 16)


def num_pieces(matrix_bytes: tuple[int, ...]) -> int:
    return triton.cdiv(max(matrix_bytes), PIECE_BYTES.value)


def order_fill(layer: HelperLayer, order: torch.Tensor, top_k: int, ram: RamWatch | None = None) -> None:
    """On the stage, after its look-up. With `ram`, also before the host is asked to locate the misses."""
    num_experts = len(layer.rivals[0])
    _order_fill[(1,)](
        order, layer.pool, layer.first_key, layer.filling, layer.history, layer.counters, layer.rivals, ram,
        layer.matrix_bytes, num_pieces(layer.matrix_bytes), top_k, num_experts, num_bins(num_experts), num_warps=16,
    )  # fmt: skip


def fill(order: torch.Tensor, located: torch.Tensor, matrix_bytes: tuple[int, ...], job: torch.Tensor) -> None:
    """On the helper. `order` and `located`, the experts' int64 [3, experts] addresses, are mapped host memory.

    `job` is scratch in the helper's own memory.
    """
    _take_order[(1,)](job, order, located, located.shape[1], num_warps=1)
    _fill[(min(NUM_PROGRAMS, num_pieces(matrix_bytes)),)](job, matrix_bytes)
