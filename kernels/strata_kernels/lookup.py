"""The device side of the expert cache: finding a step's experts, evicting for its misses, and fetching them."""

from enum import IntEnum
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from strata_kernels.grouping import count_pairs, num_bins

# Victims are the least recently used of this many slots, from a hand that goes round the pool. That is as good as
# exact LRU, and costs the same in any pool.
WINDOW = tl.constexpr(2048)
NEVER = tl.constexpr(1 << 62)
HIT_LANE, MISS_LANE = 0, 1
FETCH_PROGRAMS, FETCH_PIECE_BYTES = 32, 8192  # half as much in flight already fills PCIe 5 x16


class Mode(IntEnum):
    DECODE = 0  # every miss gets a slot, while there are slots that this step does not use
    SHORT_PROMPT = 1  # the misses of the last tokens get slots, and the others are staged
    LONG_PROMPT = 2  # the caller stages every absent expert, and the cache stays as it is


class Counter(IntEnum):
    """Positions in the tensor of counters. The first four count pairs by where their expert was read."""

    HITS = 0
    FETCHED = 1
    STREAMED = 2
    IN_PLACE = 3
    FETCHED_BYTES = 4
    IN_PLACE_BYTES = 5
    EVICTIONS = 6
    CLOCK = 7  # look-ups so far


class Pool(NamedTuple):
    """Slots of one size, shared by the layers whose experts have that size. A key is `layer * experts + expert`."""

    header: torch.Tensor  # int64: the address of slot 0, the slots that have memory, the hand
    slot_of: torch.Tensor  # int32 [keys]: -1 if absent
    key_in: torch.Tensor  # int32 [slots]: -1 if empty
    last_used: torch.Tensor  # int64 [slots]: the clock; -1 if empty


class Sources(NamedTuple):
    """Where a layer's experts are when they have no slot: int64 [3, experts] each, for gate, up and down."""

    host: torch.Tensor  # addresses in pinned memory
    staged: torch.Tensor  # offsets in a staging buffer


class Placement(NamedTuple):
    """The result of a look-up. Entries of experts that the step does not use mean nothing."""

    addresses: torch.Tensor  # int64 [3, experts]
    lanes: torch.Tensor  # int32 [experts]
    fetches: torch.Tensor  # int32 [1 + experts]: a count, then the experts to copy to their addresses
    victims: torch.Tensor  # int32 [experts]: scratch

    @classmethod
    def empty(cls, num_experts: int, device: torch.device) -> "Placement":
        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        return cls(
            zeros(3, num_experts, dtype=torch.int64), zeros(num_experts), zeros(1 + num_experts), zeros(num_experts)
        )


@triton.jit
def _choose_victims(pool: Pool, wanted: tl.tensor, now: tl.tensor, victims: tl.tensor) -> tl.tensor:
    """Write up to `wanted` slots that this step does not use to `victims`, and return how many."""
    num_slots, hand = tl.load(pool.header + 1).to(tl.int32), tl.load(pool.header + 2).to(tl.int32)
    size = tl.maximum(num_slots, 1)
    offsets = tl.arange(0, WINDOW)
    last_used = tl.load(pool.last_used + (hand + offsets) % size, mask=offsets < num_slots, other=now)
    ranks = tl.where(last_used < now, (last_used + 1) * WINDOW + offsets, NEVER)
    found = tl.minimum(wanted, tl.sum((last_used < now).to(tl.int32)))
    chosen = tl.cast(0, tl.int32)
    while chosen < found:
        oldest = tl.min(ranks)
        tl.store(victims + chosen, (hand + (oldest % WINDOW).to(tl.int32)) % size)
        ranks = tl.where(ranks == oldest, NEVER, ranks)
        chosen += 1
    tl.debug_barrier()
    tl.store(pool.header + 2, (hand + WINDOW - 1) % size)
    return found


@triton.jit(do_not_specialize=["num_pairs", "first_admitted", "first_key", "staging"])
def _look_up(
    ids: tl.tensor,
    num_pairs: tl.int32,
    first_admitted: tl.int32,
    first_key: tl.int32,
    staging: tl.int64,
    pool: Pool,
    sources: Sources,
    out: Placement,
    counters: tl.tensor,
    MODE: tl.constexpr,
    MATRIX_BYTES: tl.constexpr,
    EXPERTS: tl.constexpr,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    SLOT_BYTES: tl.constexpr = MATRIX_BYTES[0] + MATRIX_BYTES[1] + MATRIX_BYTES[2]
    experts = tl.arange(0, BINS)
    now, first_slot = tl.load(counters + 7) + 1, tl.load(pool.header)
    slots = tl.load(pool.slot_of + first_key + experts, mask=experts < EXPERTS, other=-1)
    counts = count_pairs(ids, 0, num_pairs, BINS, BLOCK)
    hit, missed = (counts > 0) & (slots >= 0), (counts > 0) & (slots < 0)
    admitted = missed
    if MODE == 1:
        admitted &= count_pairs(ids, first_admitted, num_pairs, BINS, BLOCK) > 0
    if MODE != 2:
        tl.store(pool.last_used + slots, now, hit)
    tl.debug_barrier()
    tl.store(counters + 7, now)

    # One reduction counts pairs that hit, pairs that missed, and experts that missed.
    wide = counts.to(tl.int64)
    tally = tl.sum(tl.where(hit, wide, 0) + tl.where(missed, (wide << 24) + (1 << 48), 0))
    missed_pairs, num_missed = (tally >> 24) & 0xFFFFFF, tally >> 48
    tl.atomic_add(counters, tally & 0xFFFFFF, sem="relaxed")
    num_fetches = tl.cast(0, tl.int64)
    if MODE == 2:
        tl.atomic_add(counters + 2, missed_pairs, sem="relaxed")
    elif num_missed > 0:
        found = _choose_victims(pool, tl.sum(admitted.to(tl.int32)), now, out.victims)
        turn = tl.cumsum(admitted.to(tl.int32), 0) - 1
        admitted &= turn < found
        slots = tl.where(admitted, tl.load(out.victims + turn, admitted), slots)
        evicted = tl.load(pool.key_in + slots, mask=admitted, other=-1)
        tl.debug_barrier()
        tl.store(pool.slot_of + evicted, -1, evicted >= 0)
        tl.store(pool.slot_of + first_key + experts, slots, admitted)
        tl.store(pool.key_in + slots, first_key + experts, admitted)
        tl.store(pool.last_used + slots, now, admitted)
        tl.atomic_add(counters + 6, tl.sum((evicted >= 0).to(tl.int64)), sem="relaxed")

        if MODE == 0:
            tl.store(out.fetches + 1 + turn, experts, admitted)
            num_fetches, fetched_pairs = found.to(tl.int64), tl.sum(tl.where(admitted, wide, 0))
            tl.atomic_add(counters + 3, missed_pairs - fetched_pairs, sem="relaxed")
            tl.atomic_add(counters + 5, (num_missed - num_fetches) * SLOT_BYTES, sem="relaxed")
        else:
            tl.store(out.fetches + tl.cumsum(missed.to(tl.int32), 0), experts, missed)
            num_fetches, fetched_pairs = num_missed, missed_pairs
        tl.atomic_add(counters + 1, fetched_pairs, sem="relaxed")
        tl.atomic_add(counters + 4, num_fetches * SLOT_BYTES, sem="relaxed")

    tl.store(out.fetches, num_fetches)
    tl.store(out.lanes + experts, missed.to(tl.int32), experts < EXPERTS)
    in_slot = first_slot + slots.to(tl.int64) * SLOT_BYTES
    for matrix in tl.static_range(3):
        at = matrix * EXPERTS + experts
        if MODE == 0:
            elsewhere = tl.load(sources.host + at, missed & (slots < 0))
        else:
            elsewhere = staging + tl.load(sources.staged + at, missed)
        tl.store(out.addresses + at, tl.where(slots >= 0, in_slot, elsewhere), counts > 0)
        in_slot += MATRIX_BYTES[matrix]


@triton.jit
def _fetch(
    host: tl.tensor,
    addresses: tl.tensor,
    fetches: tl.tensor,
    MATRIX_BYTES: tl.constexpr,
    EXPERTS: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    """Copy experts over the link in pieces of PIECE words, dealt in turn to a few long-running programs."""
    GATE: tl.constexpr = (MATRIX_BYTES[0] // 4 + PIECE - 1) // PIECE
    UP: tl.constexpr = GATE + (MATRIX_BYTES[1] // 4 + PIECE - 1) // PIECE
    PIECES: tl.constexpr = UP + (MATRIX_BYTES[2] // 4 + PIECE - 1) // PIECE
    work, end = tl.program_id(0), tl.load(fetches) * PIECES
    while work < end:
        piece = work % PIECES
        matrix = (piece >= GATE).to(tl.int32) + (piece >= UP).to(tl.int32)
        piece -= tl.where(matrix == 0, 0, tl.where(matrix == 1, GATE, UP))
        size = tl.where(matrix == 0, MATRIX_BYTES[0], tl.where(matrix == 1, MATRIX_BYTES[1], MATRIX_BYTES[2]))
        entry = matrix * EXPERTS + tl.load(fetches + 1 + work // PIECES)
        source = tl.multiple_of(tl.load(host + entry).to(tl.pointer_type(tl.int32)), 16)
        target = tl.multiple_of(tl.load(addresses + entry).to(tl.pointer_type(tl.int32)), 16)
        at = piece * PIECE + tl.arange(0, PIECE)
        inside = at < size // 16 * 4
        tl.store(target + at, tl.load(source + at, inside), inside)
        work += tl.num_programs(0)


class LayerLookup(NamedTuple):
    """One layer's view of the cache."""

    pool: Pool
    first_key: int
    sources: Sources
    matrix_bytes: tuple[int, ...]  # multiples of 16
    placement: Placement
    counters: torch.Tensor

    def place(self, ids: torch.Tensor, mode: Mode, staging: int = 0, num_admitted_tokens: int = 0) -> None:
        """Fill `placement` for int32 `ids` [tokens, top_k]. Prompts need the address of a `staging` buffer."""
        num_experts, first_admitted = len(self.placement.lanes), max(0, len(ids) - num_admitted_tokens) * ids.shape[1]
        block = 512 if mode == Mode.DECODE else 2048
        _look_up[(1,)](
            ids, ids.numel(), first_admitted, self.first_key, staging, self.pool, self.sources, self.placement,
            self.counters, int(mode), self.matrix_bytes, num_experts, num_bins(num_experts), block, num_warps=16,
        )  # fmt: skip

    def fetch(self) -> None:
        """Copy the experts that the last `place` listed."""
        _fetch[(FETCH_PROGRAMS,)](
            self.sources.host, self.placement.addresses, self.placement.fetches, self.matrix_bytes,
            len(self.placement.lanes), FETCH_PIECE_BYTES // 4,
        )  # fmt: skip
