"""How a step reaches the host's threads from inside a graph: flags and buffers in mapped host memory.

The GPU writes a request, and then its ticket, which is the look-up's clock. The host (native/mailbox.c) writes the
ticket back once the missed experts are in RAM, and again once its share of them is computed.

No kernel waits longer than PATIENCE_SECONDS. One that gives up sets a flag, which the worker clears. Until then the
host takes no new request and no kernel waits, so the steps under way end at once, with results that must be dropped.
"""

import time
from types import SimpleNamespace
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from strata_kernels.cache.lookup import CLOCK, LayerLookup, Pool
from strata_kernels.early_start import early, wait_for_inputs
from strata_kernels.experts.grouping import CPU_LANE, HIT_LANE, num_bins
from strata_kernels.host.stopwatch import now, start, stop
from strata_kernels.native.structures import enum
from strata_kernels.quants.bits import INTERPRETED

PATIENCE_SECONDS = 1.5  # a display's watchdog resets the card after 2 s on Windows, and 7 on Linux
POLL_SECONDS = 20e-6


Flag, _SIZES = SimpleNamespace(**enum("flag")), enum("mailbox_size")
NUM_FLAGS, EXPECTED = _SIZES["NUM_FLAGS"], tl.constexpr(_SIZES["MOST_GUESSES"])
_POSTED, _LOCATED, _COMPUTED, _GAVE_UP_ON = map(
    tl.constexpr, (Flag.POSTED, Flag.LOCATED, Flag.COMPUTED, Flag.GAVE_UP_ON)
)
_LAYER, _NUM_TOKENS, _TOP_K = map(tl.constexpr, (Flag.LAYER, Flag.NUM_TOKENS, Flag.TOP_K))
_HAS_CPU_WORK, _NUM_EXPECTED, _ACCEPTED = map(tl.constexpr, (Flag.HAS_CPU_WORK, Flag.NUM_EXPECTED, Flag.ACCEPTED))


class Mailbox(NamedTuple):
    """Mapped host memory, as the device sees it."""

    flags: torch.Tensor
    lanes: torch.Tensor  # int32 [experts]
    expected: torch.Tensor  # int32 [EXPECTED]: the next layer's likely misses
    displaced: torch.Tensor  # as in the look-up's swaps
    write_backs: torch.Tensor
    ids: torch.Tensor  # int32 [pairs]: -1 where the pair is not the CPU's
    weights: torch.Tensor  # float32 [pairs]
    x: torch.Tensor  # [tokens, hidden], in the model's type
    out: torch.Tensor  # float32 [tokens, hidden]


@triton.jit
def publish() -> None:
    """Everything that any thread has written reaches the host before what is written next."""
    if not INTERPRETED:
        tl.inline_asm_elementwise("fence.acq_rel.sys; mov.u32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1)
    tl.debug_barrier()


@triton.jit(do_not_specialize=["num_values"])
def _send_inputs(
    target: tl.tensor, x: tl.tensor, num_values: tl.int32, num_on_cpu: tl.tensor, BLOCK: tl.constexpr
) -> None:
    if tl.load(num_on_cpu) > 0:
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        inside = at < num_values // 8 * 8
        tl.store(target + at, tl.load(x + at, inside), inside)


@triton.jit(
    do_not_specialize=["layer", "num_tokens", "num_values", "num_guesses"],
    do_not_specialize_on_alignment=["next_slots"],
)
def _post(
    box: Mailbox,
    layer: tl.int32,
    num_tokens: tl.int32,
    num_values: tl.int32,
    x: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    lanes: tl.tensor,
    displaced: tl.tensor,
    num_on_cpu: tl.tensor,
    counters: tl.tensor,
    guesses: tl.tensor,
    num_guesses: tl.int32,
    next_slots: tl.tensor,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    BINS: tl.constexpr,
) -> None:
    FROM_DISK: tl.constexpr = displaced is not None
    has_cpu_work = tl.load(num_on_cpu) > 0
    if has_cpu_work:
        first = tl.cast(0, tl.int32)
        while first < num_values:
            at = first + tl.arange(0, 4096)
            inside = at < num_values // 8 * 8
            tl.store(box.x + at, tl.load(x + at, inside), inside)
            first += 4096
        first = tl.cast(0, tl.int32)
        while first < num_tokens * TOP_K:
            pairs = first + tl.arange(0, 256)
            is_pair = pairs < num_tokens * TOP_K
            experts = tl.load(ids + pairs, mask=is_pair, other=-1)
            is_ours = tl.load(lanes + experts, mask=experts >= 0, other=HIT_LANE) == CPU_LANE
            tl.store(box.ids + pairs, tl.where(is_ours, experts, -1), is_pair)
            tl.store(box.weights + pairs, tl.load(weights + pairs, is_pair), is_pair)
            first += 256
    if FROM_DISK:
        every = tl.arange(0, BINS)
        tl.store(box.lanes + every, tl.load(lanes + every, every < EXPERTS), every < EXPERTS)
        tl.store(box.displaced + every, tl.load(displaced + every, every < EXPERTS), every < EXPERTS)
        if guesses is not None:
            places = tl.arange(0, EXPECTED)
            guess = tl.load(guesses + places, mask=places < num_guesses, other=0)
            tl.store(box.expected + places, tl.where(tl.load(next_slots + guess) < 0, guess, -1), places < num_guesses)
    if has_cpu_work | FROM_DISK:
        tl.store(box.flags + _LAYER, layer)
        tl.store(box.flags + _NUM_TOKENS, num_tokens)
        tl.store(box.flags + _TOP_K, TOP_K)
        tl.store(box.flags + _HAS_CPU_WORK, has_cpu_work.to(tl.int64))
        tl.store(box.flags + _NUM_EXPECTED, num_guesses)
        publish()
        tl.store(box.flags + _POSTED, tl.load(counters + CLOCK))


@triton.jit
def wait_for(
    flags: tl.tensor, FLAG: tl.constexpr, clock: tl.tensor, stopwatch: tl.tensor, PATIENCE: tl.constexpr
) -> tl.tensor:
    """Whether the answer came. For one warp, whose threads all see the same."""
    ticket, started = tl.load(clock), now()
    tl.store(stopwatch, started)
    is_missing = tl.load(flags + FLAG, volatile=True) != ticket
    waiting = is_missing
    while waiting:
        waited = now() - started
        gives_up = waited > PATIENCE
        if waited > 1000000:
            gives_up |= tl.load(flags + _GAVE_UP_ON, volatile=True) != 0
        is_missing = tl.load(flags + FLAG, volatile=True) != ticket
        waiting = is_missing & ~gives_up
    if is_missing:
        tl.store(flags + _GAVE_UP_ON, FLAG, tl.load(flags + _GAVE_UP_ON, volatile=True) == 0)
    tl.store(stopwatch, 0)
    tl.atomic_add(stopwatch + 1, now() - started, sem="relaxed")
    return ~is_missing


@triton.jit(do_not_specialize=["zeros"], do_not_specialize_on_alignment=["located", "host", "slots", "stopwatch"])
def _await_ram(
    flags: tl.tensor,
    located: tl.tensor,
    ordered: tl.tensor,
    write_backs: tl.tensor,
    zeros: tl.int64,
    host: tl.tensor,
    addresses: tl.tensor,
    lanes: tl.tensor,
    slots: tl.tensor,
    pool: Pool,
    counters: tl.tensor,
    stopwatch: tl.tensor,
    IN_PLACE: tl.constexpr,
    EXPERTS: tl.constexpr,
    BINS: tl.constexpr,
    PATIENCE: tl.constexpr,
) -> None:
    have_come = wait_for(flags, _LOCATED, counters + CLOCK, stopwatch, PATIENCE)
    publish()
    experts = tl.arange(0, BINS)
    missed = tl.load(lanes + experts, mask=experts < EXPERTS, other=HIT_LANE) != HIT_LANE
    given = tl.load(slots + experts, mask=missed, other=-1)
    for matrix in tl.static_range(3):
        at = matrix * EXPERTS + experts
        address = tl.where(have_come, tl.load(located + at, missed, volatile=True), zeros)
        tl.store(host + at, address, missed)
        if IN_PLACE:
            tl.store(addresses + at, address, missed & (given < 0))
    tl.store(write_backs + experts, tl.load(ordered + experts, missed & have_come, other=0, volatile=True), missed)
    tl.store(flags + _ACCEPTED, tl.load(counters + CLOCK), have_come)
    if ~have_come:  # their slots will not hold them
        tl.debug_barrier()
        tl.store(slots + experts, -1, given >= 0)
        tl.store(pool.key_in + given, -1, given >= 0)
        tl.store(pool.ranks + given, -1, given >= 0)


@triton.jit(do_not_specialize_on_alignment=["stopwatch", "following"])
def _await_cpu(
    flags: tl.tensor,
    num_on_cpu: tl.tensor,
    counters: tl.tensor,
    stopwatch: tl.tensor,
    following: tl.tensor,
    PATIENCE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    wait_for_inputs(EARLY)
    if tl.load(num_on_cpu) > 0:
        wait_for(flags, _COMPUTED, counters + CLOCK, stopwatch, PATIENCE)
    if following is not None:
        tl.store(following, now())


def post(
    box: Mailbox,
    layer: int,
    lookup: LayerLookup,
    routed: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
    guesses: tuple[torch.Tensor, LayerLookup] | None = None,
    is_prompt: bool = False,
) -> None:
    """Post a layer's (x, ids, weights), if the host has anything to do.

    `guesses` are int64 ids for the next layer, likeliest first, with that layer's look-up.
    """
    (x, ids, weights), placement = routed, lookup.placement
    likely, next_slots = (guesses[0], guesses[1].slots) if guesses else (None, None)
    if is_prompt:  # too much for the one program that posts
        _send_inputs[(triton.cdiv(x.numel(), 8192),)](box.x, x, x.numel(), placement.num_on_cpu, 8192, num_warps=8)
    _post[(1,)](
        box, layer, len(x), 0 if is_prompt else x.numel(), x, ids, weights, placement.lanes,
        lookup.swaps and lookup.swaps.displaced, placement.num_on_cpu, lookup.counters, likely,
        0 if likely is None else min(len(likely), EXPECTED.value), next_slots,
        ids.shape[1], len(placement.lanes), num_bins(len(placement.lanes)), num_warps=8,
    )  # fmt: skip


def await_ram(
    box: Mailbox, lookup: LayerLookup, located: torch.Tensor, zeros: int, stopwatch: torch.Tensor, in_place: bool
) -> None:
    """Wait until the missed experts are in RAM, and take their addresses from `located`, mapped int64 [3, experts].

    If they do not come, they are read from the address `zeros`. Stale bytes could decode to NaN, which is no safe input
    for the kernels that pick indices.
    """
    assert lookup.swaps is not None
    placement, num_experts = lookup.placement, len(lookup.placement.lanes)
    _await_ram[(1,)](
        box.flags, located, box.write_backs, lookup.swaps.write_backs, zeros, lookup.sources.host, placement.addresses,
        placement.lanes, lookup.slots, lookup.pool, lookup.counters, stopwatch, in_place, num_experts,
        num_bins(num_experts), patience(), num_warps=1,
    )  # fmt: skip


def await_cpu(box: Mailbox, lookup: LayerLookup, stopwatch: torch.Tensor, following: torch.Tensor | None) -> None:
    """Wait until `box.out` holds the CPU's share, if it has one. A `following` stopwatch is then started."""
    _await_cpu[(1,)](
        box.flags, lookup.placement.num_on_cpu, lookup.counters, stopwatch, following, patience(),
        **early(stopwatch.device), num_warps=1,
    )  # fmt: skip


def patience() -> int:
    """In nanoseconds."""
    return round(PATIENCE_SECONDS * 1e9)


def wait_on_host(flags: torch.Tensor, answer: int, stopwatch: torch.Tensor) -> None:
    """Outside a graph, wait here for the answer to the last post, so that the kernel that follows need not.

    It takes as long as it takes, but nothing is launched ahead meanwhile.
    """
    if stopwatch.is_cuda and torch.cuda.is_current_stream_capturing():
        return
    start(stopwatch)
    if stopwatch.is_cuda:
        torch.cuda.current_stream().synchronize()
    values, posted = flags.numpy(), Flag.ROWS_POSTED if answer == Flag.ROWS_READ else Flag.POSTED
    while values[answer] != values[posted] and not values[Flag.GAVE_UP_ON]:
        time.sleep(POLL_SECONDS)
    stop(stopwatch)
