"""The device side of the expert cache: finding a step's experts, dealing out its misses, and evicting for them."""

from enum import IntEnum
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from strata_kernels.early_start import early, wait_for_inputs
from strata_kernels.experts.grouping import CPU_LANE, HIT_LANE, MISS_LANE, PairGroups, count_pairs, num_bins, sort_pairs
from strata_kernels.native.structures import enum
from strata_kernels.quants.bits import prefetch

# An expert's rank is the time of its last use, plus a bonus for each doubling of its recent uses, which fade with this
# half-life. The bonus is in steps, and grows with the cache: this many for each token's worth of experts that it holds.
HALF_LIFE_STEPS, BONUS_STEPS = tl.constexpr(48), tl.constexpr(1.4)
# Victims are the lowest ranks among this many slots, from a hand that goes round the pool, so any pool costs the same.
WINDOW = tl.constexpr(2048)
NEVER = tl.constexpr(1 << 62)
DEAL_UNIT = tl.constexpr(16)  # deals are in sixteenths of an expert, and rounded by chance
NOT_ADMITTED = tl.constexpr(enum("displaced")["NOT_ADMITTED"])
MOST_PROMPT_PAIRS = tl.constexpr(4)  # of an expert that the CPU takes to fill its time


class Mode(IntEnum):
    DECODE = 0  # every fetched miss gets a slot, while there are slots that this step does not use
    SHORT_PROMPT = 1  # the misses of the last tokens get slots, and `rounds.line_up` places the others
    LONG_PROMPT = 2  # the caller prefetches every absent expert, and the cache stays as it is


class Counter(IntEnum):
    """Positions in the tensor of counters. The first five count pairs by where their expert was read."""

    HITS = 0
    FETCHED = 1
    STREAMED = 2
    IN_PLACE = 3
    ON_CPU = 4
    FETCHED_BYTES = 5
    IN_PLACE_BYTES = 6
    EVICTIONS = 7
    CLOCK = 8  # look-ups so far


_DECODE, _SHORT_PROMPT, _LONG_PROMPT = (tl.constexpr(mode.value) for mode in Mode)
_HITS, _FETCHED, _STREAMED, _IN_PLACE, _ON_CPU, _FETCHED_BYTES, _IN_PLACE_BYTES, _EVICTIONS, CLOCK = (
    tl.constexpr(counter.value) for counter in Counter
)


class Pool(NamedTuple):
    """Slots of one size, shared by the layers whose experts have that size. A key is `layer * experts + expert`."""

    header: torch.Tensor  # int64: the address of slot 0, the slots that have memory, the hand, the slots of all pools
    slot_of: torch.Tensor  # int32 [keys]: -1 if absent
    key_in: torch.Tensor  # int32 [slots]: -1 if empty
    ranks: torch.Tensor  # int64 [slots]: -1 if empty


class History(NamedTuple):
    """Of each of a layer's experts, resident or not."""

    last_used: torch.Tensor  # int64: the clock
    recent_uses: torch.Tensor  # float32: as of `last_used`
    uses: torch.Tensor  # int64: look-ups that used it, for the profile


class Sources(NamedTuple):
    """Where a layer's experts are when they have no slot, and who takes them."""

    host: torch.Tensor  # int64 [3, experts]: addresses in pinned memory of gate, up and down
    prefetched: torch.Tensor  # int64 [3, experts]: offsets in a prefetch buffer
    # int32 [experts + 3]. For each number of misses, how many go to the CPU. Then how many of those are also fetched
    # once the link is free, both in DEAL_UNITs; and the most pairs that an expert on the CPU may have.
    deal: torch.Tensor


class Placement(NamedTuple):
    """The result of a look-up. Addresses of experts that the step does not use mean nothing."""

    addresses: torch.Tensor  # int64 [3, experts]
    lanes: torch.Tensor  # int32 [experts]
    hits: torch.Tensor  # int32 [1 + experts]: a count, then the experts that had a slot
    misses: torch.Tensor  # the same, for the others that the card computes
    fetches: torch.Tensor  # the same, for the experts to copy to their addresses
    late_fetches: torch.Tensor  # the same, for experts that the CPU computes this time
    num_on_cpu: torch.Tensor  # int32 [1]
    victims: torch.Tensor  # int32 [experts]: scratch

    @classmethod
    def empty(cls, num_experts: int, device: torch.device) -> "Placement":
        sizes = (num_experts, *[1 + num_experts] * 4, 1, num_experts)
        addresses = torch.zeros(3, num_experts, dtype=torch.int64, device=device)
        return cls(addresses, *(torch.zeros(size, dtype=torch.int32, device=device) for size in sizes))


class Swaps(NamedTuple):
    """Where RAM lacks some experts, one that is evicted may have to go back there. Both are by the missed expert."""

    displaced: torch.Tensor  # int32: the key that had its slot, -1 if that was empty, or NOT_ADMITTED
    write_backs: torch.Tensor  # int64: where in RAM its slot goes before it is fetched, or 0. The host says.

    @classmethod
    def empty(cls, num_experts: int, device: torch.device) -> "Swaps":
        return cls(*(torch.zeros(num_experts, dtype=dtype, device=device) for dtype in (torch.int32, torch.int64)))


@triton.jit
def _count(counters: tl.tensor, COUNTER: tl.constexpr, amount: tl.tensor) -> None:
    tl.atomic_add(counters + COUNTER, amount.to(tl.int64), sem="relaxed")


@triton.jit
def number_members(members: tl.tensor, first: tl.tensor) -> tl.tensor:
    """Number the members from 0, starting with those in `first`."""
    packed = tl.where(members, tl.where(first, 1, 1 << 16), 0)
    running, num_first = tl.cumsum(packed, 0), tl.sum(packed) & 0xFFFF
    return tl.where(first, running & 0xFFFF, num_first + (running >> 16)) - 1


@triton.jit
def _count_tokens(ids: tl.tensor, num_pairs: tl.tensor, TOP_K: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Without the padding that ends a graph's batch."""
    start, end = tl.cast(0, tl.int32), tl.cast(0, tl.int32)
    while start < num_pairs:
        at = start + tl.arange(0, BLOCK)
        is_pair = tl.load(ids + at, mask=at < num_pairs, other=-1) >= 0
        end = tl.maximum(end, tl.max(tl.where(is_pair, at + 1, 0)))
        start += BLOCK
    return (end + TOP_K - 1) // TOP_K


@triton.jit
def _fill_cpu(
    on_cpu: tl.tensor, offered: tl.tensor, counts: tl.tensor, num_missed: tl.tensor, for_cpu: tl.tensor
) -> tl.tensor:
    """Add experts to the CPU's, the least busy first, for as long as it would end before the link.

    The deal says that it computes `for_cpu` pairs while the link carries the other misses.
    """
    for num_pairs in tl.static_range(2, MOST_PROMPT_PAIRS + 1):
        joining = offered & ~on_cpu & (counts == num_pairs)
        turns = tl.cumsum(joining.to(tl.int32), 0)
        cpu_pairs = tl.sum(tl.where(on_cpu, counts, 0)) + turns * num_pairs
        on_link = num_missed - tl.sum(on_cpu.to(tl.int32)) - turns
        on_cpu |= joining & (cpu_pairs * (num_missed - for_cpu) <= on_link * for_cpu)
    return on_cpu


@triton.jit
def _choose_victims(
    pool: Pool, num_slots: tl.tensor, hand: tl.tensor, wanted: tl.tensor, victims: tl.tensor
) -> tl.tensor:
    """Write up to `wanted` slots that this step does not use to `victims`, and return how many."""
    size = tl.maximum(num_slots, 1)
    offsets = tl.arange(0, WINDOW)
    ranks = tl.load(pool.ranks + (hand + offsets) % size, mask=offsets < num_slots, other=NEVER)
    ranks = tl.where(ranks < NEVER, (ranks + 1) * WINDOW + offsets, NEVER)
    found = tl.minimum(wanted, tl.sum((ranks < NEVER).to(tl.int32)))
    chosen = tl.cast(0, tl.int32)
    while chosen < found:
        lowest = tl.min(ranks)
        tl.store(victims + chosen, (hand + (lowest % WINDOW).to(tl.int32)) % size)
        ranks = tl.where(ranks == lowest, NEVER, ranks)
        chosen += 1
    tl.debug_barrier()
    tl.store(pool.header + 2, (hand + WINDOW - 1) % size)
    return found


@triton.jit
def _prefetch_tables(
    pool: Pool, first_key: tl.tensor, history: History, sources: Sources, EXPERTS: tl.constexpr, BINS: tl.constexpr
) -> None:
    """A step's weights have pushed them out of the L2, and the look-up would wait for each in turn."""
    experts = tl.arange(0, BINS)
    tables = pool.slot_of + first_key, history.last_used, history.recent_uses, history.uses, sources.deal
    for i in tl.static_range(len(tables)):
        prefetch(tables[i] + experts, experts < EXPERTS)
    num_slots, hand = tl.load(pool.header + 1, volatile=True), tl.load(pool.header + 2, volatile=True)
    offsets = 4 * tl.arange(0, WINDOW // 4)
    window = (hand.to(tl.int32) + offsets) % tl.maximum(num_slots.to(tl.int32), 1)
    prefetch(pool.ranks + window, offsets < num_slots)
    prefetch(pool.key_in + window, offsets < num_slots)


@triton.jit(do_not_specialize=["num_pairs", "first_key", "prefetch_buffer", "num_layers"])
def _look_up(
    ids: tl.tensor,
    num_pairs: tl.int32,
    first_key: tl.int32,
    prefetch_buffer: tl.int64,
    pool: Pool,
    history: History,
    sources: Sources,
    out: Placement,
    groups: PairGroups,
    displaced: tl.tensor,
    counters: tl.tensor,
    matrix_bytes: tl.tuple,
    num_layers: tl.int32,
    MODE: tl.constexpr,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A second program sorts the pairs into `groups` meanwhile."""
    if groups is not None:  # noqa: SIM102  (known when compiling, unlike the next)
        if tl.program_id(0) == 1:
            wait_for_inputs(EARLY, STARTS_NEXT=False)
            sort_pairs(ids, num_pairs, groups, BINS, BLOCK)
            return
    _prefetch_tables(pool, first_key, history, sources, EXPERTS, BINS)
    wait_for_inputs(EARLY, STARTS_NEXT=False)
    slot_bytes = matrix_bytes[0] + matrix_bytes[1] + matrix_bytes[2]
    experts = tl.arange(0, BINS)
    is_expert = experts < EXPERTS
    now, first_slot, all_slots = tl.load(counters + CLOCK) + 1, tl.load(pool.header), tl.load(pool.header + 3)
    num_slots, hand = tl.load(pool.header + 1).to(tl.int32), tl.load(pool.header + 2).to(tl.int32)
    late_share, most_pairs = tl.load(sources.deal + EXPERTS + 1), tl.load(sources.deal + EXPERTS + 2)
    slots = tl.load(pool.slot_of + first_key + experts, mask=is_expert, other=-1)
    idle_steps = (now - tl.load(history.last_used + experts, is_expert, other=0)).to(tl.float32) / num_layers
    recent_uses = tl.load(history.recent_uses + experts, is_expert, other=0) * tl.exp2(-idle_steps / HALF_LIFE_STEPS)
    uses = tl.load(history.uses + experts, is_expert, other=0)
    counts = count_pairs(ids, 0, num_pairs, BINS, BLOCK)
    used = counts > 0
    hit, missed = used & (slots >= 0), used & (slots < 0)
    if MODE != _LONG_PROMPT:
        tl.store(pool.ranks + slots, NEVER, hit)  # until the victims are chosen
    tl.debug_barrier()
    tl.store(counters + CLOCK, now)

    # One reduction counts pairs that hit, pairs that missed, and experts that missed.
    pairs = counts.to(tl.int64)
    tally = tl.sum(tl.where(hit, pairs, 0) + tl.where(missed, (pairs << 24) + (1 << 48), 0))
    missed_pairs, num_missed = (tally >> 24) & 0xFFFFFF, (tally >> 48).to(tl.int32)
    _count(counters, _HITS, tally & 0xFFFFFF)
    on_cpu, previous = experts < 0, tl.full((BINS,), NOT_ADMITTED, tl.int32)
    num_fetches, num_late, num_on_cpu = tl.cast(0, tl.int32), tl.cast(0, tl.int32), tl.cast(0, tl.int32)
    if MODE == _LONG_PROMPT:
        _count(counters, _STREAMED, missed_pairs)
    elif num_missed > 0:
        chance = (((now * 40503) >> 7) % DEAL_UNIT).to(tl.int32)
        for_cpu = (tl.load(sources.deal + num_missed) + chance) // DEAL_UNIT
        admitted = missed
        if for_cpu > 0:  # the CPU takes strangers first, and the experts that it has seen before are fetched first
            is_familiar = (recent_uses > 0.25) | (counts > 1)
            on_cpu = missed & (counts <= most_pairs)
            on_cpu &= number_members(on_cpu, ~is_familiar) < for_cpu
            admitted &= ~on_cpu | (number_members(on_cpu, is_familiar) < (late_share + chance) // DEAL_UNIT)
        if MODE == _SHORT_PROMPT:
            num_admitted_tokens = (all_slots // num_layers // TOP_K).to(tl.int32)
            first_admitted = tl.maximum(_count_tokens(ids, num_pairs, TOP_K, BLOCK) - num_admitted_tokens, 0) * TOP_K
            admitted &= count_pairs(ids, first_admitted, num_pairs, BINS, BLOCK) > 0
            if for_cpu > 0:  # few of a prompt's experts have as few pairs as the deal asks
                on_cpu = _fill_cpu(on_cpu, missed & ~admitted, counts, num_missed, for_cpu)

        turns = number_members(admitted, ~on_cpu)
        found = _choose_victims(pool, num_slots, hand, tl.sum(admitted.to(tl.int32)), out.victims)
        admitted &= turns < found
        slots = tl.where(admitted, tl.load(out.victims + turns, admitted), slots)
        evicted = tl.load(pool.key_in + slots, mask=admitted, other=-1)
        previous = tl.where(admitted, evicted, previous)
        tl.debug_barrier()
        tl.store(pool.slot_of + evicted, -1, evicted >= 0)
        tl.store(pool.slot_of + first_key + experts, slots, admitted)
        tl.store(pool.key_in + slots, first_key + experts, admitted)

        late, fetched = admitted & on_cpu, (admitted if MODE == _DECODE else missed) & ~on_cpu
        kinds = fetched.to(tl.int64) + (late.to(tl.int64) << 16) + (on_cpu.to(tl.int64) << 32)
        kinds += (evicted >= 0).to(tl.int64) << 48
        places, totals = tl.cumsum(kinds, 0), tl.sum(kinds)
        tl.store(out.fetches + (places & 0xFFFF), experts, fetched)
        tl.store(out.late_fetches + ((places >> 16) & 0xFFFF), experts, late)
        num_fetches, num_late = (totals & 0xFFFF).to(tl.int32), ((totals >> 16) & 0xFFFF).to(tl.int32)
        num_on_cpu = ((totals >> 32) & 0xFFFF).to(tl.int32)
        served = tl.sum(tl.where(fetched, pairs, 0) + tl.where(on_cpu, pairs << 32, 0))
        _count(counters, _EVICTIONS, totals >> 48)
        _count(counters, _FETCHED, served & 0xFFFFFF)
        _count(counters, _ON_CPU, served >> 32)
        _count(counters, _IN_PLACE, missed_pairs - (served & 0xFFFFFF) - (served >> 32))
        _count(counters, _FETCHED_BYTES, (num_fetches + num_late).to(tl.int64) * slot_bytes)
        _count(counters, _IN_PLACE_BYTES, (num_missed - num_fetches - num_on_cpu).to(tl.int64) * slot_bytes)

    if MODE != _LONG_PROMPT:
        bonus = BONUS_STEPS / TOP_K * all_slots.to(tl.float32) * tl.log2(recent_uses + 1)
        tl.store(pool.ranks + slots, now + bonus.to(tl.int64), used & (slots >= 0))
        tl.store(history.last_used + experts, now, used)
        tl.store(history.recent_uses + experts, recent_uses + 1, used)
        tl.store(history.uses + experts, uses + 1, used)
    if MODE == _DECODE:
        on_link = missed & ~on_cpu
        listings = tl.cumsum(hit.to(tl.int32) + (on_link.to(tl.int32) << 16), 0)
        tl.store(out.hits + (listings & 0xFFFF), experts, hit)
        tl.store(out.misses + (listings >> 16), experts, on_link)
        tl.store(out.hits + 0 * experts, listings & 0xFFFF, experts == BINS - 1)
        tl.store(out.misses, num_missed - num_on_cpu)
    if displaced is not None:
        tl.store(displaced + experts, previous, is_expert)
    tl.store(out.fetches, num_fetches)
    tl.store(out.late_fetches, num_late)
    tl.store(out.num_on_cpu, num_on_cpu)
    tl.store(out.lanes + experts, tl.where(on_cpu, CPU_LANE, tl.where(missed, MISS_LANE, HIT_LANE)), is_expert)
    in_slot = first_slot + slots.to(tl.int64) * slot_bytes
    for matrix in tl.static_range(3):
        at = matrix * EXPERTS + experts
        if MODE == _DECODE:
            elsewhere = tl.load(sources.host + at, missed & (slots < 0))
        elif MODE == _LONG_PROMPT:
            elsewhere = prefetch_buffer + tl.load(sources.prefetched + at, missed)
        else:
            elsewhere = 0
        tl.store(out.addresses + at, tl.where(slots >= 0, in_slot, elsewhere), used)
        in_slot += matrix_bytes[matrix]


class LayerLookup(NamedTuple):
    """One layer's view of the cache."""

    pool: Pool
    first_key: int
    history: History
    sources: Sources
    placement: Placement
    counters: torch.Tensor
    matrix_bytes: tuple[int, ...]  # multiples of 16
    num_layers: int
    swaps: Swaps | None = None

    @property
    def slots(self) -> torch.Tensor:
        return self.pool.slot_of[self.first_key : self.first_key + len(self.placement.lanes)]

    def place(self, ids: torch.Tensor, mode: Mode, prefetch_buffer: int = 0, groups: PairGroups | None = None) -> None:
        """Fill `placement`, and any `groups`, for int32 `ids` [tokens, top_k]. Long prompts need a prefetch buffer."""
        top_k, num_experts = ids.shape[1], len(self.placement.lanes)
        warps = 8 if mode == Mode.DECODE else 16
        _look_up[(1 if groups is None else 2,)](
            ids, ids.numel(), self.first_key, prefetch_buffer,
            self.pool, self.history, self.sources, self.placement, groups, self.swaps and self.swaps.displaced,
            self.counters, self.matrix_bytes, self.num_layers, int(mode), top_k, num_experts, num_bins(num_experts),
            32 * warps if mode == Mode.DECODE else 2048, **early(ids.device),
            num_warps=warps, maxnreg=128,  # alone on its SM, it need not spill
        )  # fmt: skip
