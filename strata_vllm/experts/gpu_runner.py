"""A layer of routed experts on the GPU, in the way that suits the size of the step."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from vllm.compilation.breakable_cudagraph import BreakableCUDAGraphCapture

from strata_kernels.cache.fetch import fetch
from strata_kernels.cache.lookup import Counter, Mode
from strata_kernels.cache.rounds import Line, line_up
from strata_kernels.experts.compute import ExpertPass, ExpertShape
from strata_kernels.experts.grouping import LONG_TILE_PAIRS, CpuShare, PairGroups, combine
from strata_kernels.host import mailbox, stopwatch
from strata_kernels.host.mailbox import Flag
from strata_kernels.int8 import sizes as int8_sizes
from strata_kernels.int8.experts import Int8Pass
from strata_kernels.quants.decoders import grid_of
from strata_placement.estimates import longest_short_prompt
from strata_placement.helper_deal import Kind
from strata_placement.ledger import BORROWED_ROUNDS, NUM_PARTS, NUM_PLACES, STANDING_ROUNDS
from strata_vllm.device.driver import Driver
from strata_vllm.errors import StrataError
from strata_vllm.experts.cache import ExpertCache
from strata_vllm.experts.lanes import rounds
from strata_vllm.experts.lanes.helper.card import Helper, Routed
from strata_vllm.experts.lanes.helper.group import HelperGroup
from strata_vllm.experts.lanes.host import HostLane
from strata_vllm.experts.lanes.look_ahead import guess_experts
from strata_vllm.experts.lanes.prompt_share import PromptShare
from strata_vllm.experts.lanes.shared import SharedLane, add_shared
from strata_vllm.experts.lanes.streaming import Streaming
from strata_vllm.experts.lanes.uploads import Uploads

LANES = ("link", "cpu", "disk")


class GpuExperts:
    """Layers run in order, on one stream. The lane is needed if the CPU takes a share, or RAM lacks some experts."""

    def __init__(
        self,
        driver: Driver,
        cache: ExpertCache,
        top_k: int,
        max_decode_tokens: int,
        lane: HostLane | None = None,
        routers: Sequence[torch.Tensor | None] = (),
        helpers: Sequence[Helper] = (),
        looks_ahead: bool = True,
        standing_tokens: int = 0,
    ) -> None:
        """Without `looks_ahead`, decode spends no time on guessing what to read from disk.

        Short prompts of up to `standing_tokens` have a buffer of their own, and can be captured.
        """
        self.cache, self.max_decode_tokens, self.lane = cache, max_decode_tokens, lane
        self.standing_tokens = max(standing_tokens, max_decode_tokens)
        standing_bytes = self._landing_bytes(STANDING_ROUNDS) * (standing_tokens > max_decode_tokens)
        self._standing = torch.empty(standing_bytes, dtype=torch.uint8, device=driver.device)
        self.helpers = HelperGroup(helpers, driver.device)
        self.stopwatches = torch.zeros(len(LANES), 2, dtype=torch.int64, device=driver.device)
        self.is_warming_up = False  # results are then of no use
        self.is_patient = False  # the host then waits for the CPU lane too, in the card's place
        self.int8: defaultdict[ExpertShape, set[int]] = defaultdict(set)  # long prompts' sizes at which that is faster
        self._link_wait, self._cpu_wait, self._disk_wait = self.stopwatches
        self._driver, self._routers, self._top_k = driver, routers, top_k
        self._from_disk = cache.store.handle is not None
        self._looks_ahead = self._from_disk and looks_ahead
        self._has_small_ring = cache.store.has_small_ring
        self._uploads, self._no_deal = Uploads(driver, cache.store), torch.zeros_like(cache.lookups[0].sources.deal)
        self._cpu = lane if lane and lane.team else None
        if lane and lane.row_requests:
            lane.row_requests.open(lane.box.flags, self._disk_wait)
        self._streams = torch.get_device_module(driver.device)
        self._link, self._to_host = (self._streams.Stream(priority=-1) for _ in range(2))
        self.streaming = Streaming(driver, cache, self._uploads, self._link)
        self.prompt_share = PromptShare(self._cpu, routers, driver.device) if self._cpu else None
        # Of the long prompt that is running: what no card computes from a slot, and what of its next layer is not sent.
        self._absent = self._held_back = np.empty(0, dtype=bool)
        self._prompts_cpu: PromptShare | None = None
        for layer in cache.layers:
            for qtype in (layer.shape.gate, layer.shape.up, layer.shape.down):
                grid_of(qtype, driver.device)

    def __call__(
        self, layer: int, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, shared: SharedLane | None = None
    ) -> torch.Tensor:
        if len(x) > self.max_decode_tokens and layer < self.cache.num_trunk_layers:
            run = self._short_prompt if self._is_short(len(x)) else self._long_prompt
        elif self._has_small_ring:
            run = self._decode_in_turns
        else:
            return self._decode(layer, (x, ids, weights), shared)
        return add_shared(run(layer, (x, ids, weights)), shared)

    def borrowed_bytes(self, num_tokens: int) -> int:
        """Of the buffer for a prompt's absent experts."""
        is_short = self._is_short(num_tokens)
        return self._landing_bytes(BORROWED_ROUNDS) if is_short else self.cache.prefetch_layout.num_bytes

    def can_replay(self, num_tokens: int) -> bool:
        """A graph would leave all of a loose layer's misses to the CPU."""
        return num_tokens <= self.max_decode_tokens or not self.cache.store.loose

    def forget_unanswered(self) -> None:
        """After a wait for the host ran out, with every card idle. Helpers may have been filled from stale RAM."""
        if self._from_disk:
            self.helpers.forget_experts()

    def _is_short(self, num_tokens: int) -> bool:
        return num_tokens <= longest_short_prompt(self.cache.store.num_experts, self._top_k)

    def _landing_bytes(self, num_rounds: int) -> int:
        """Of a buffer through which any of the trunk's layers passes in so many rounds."""
        largest = max(layer.shape.num_bytes for layer in self.cache.layers[: self.cache.num_trunk_layers])
        return 2 * -(-self.cache.store.num_experts // num_rounds) * largest

    def _work(self, layer: int, routed: Routed, kind: type[ExpertPass] = ExpertPass) -> ExpertPass:
        return kind(self.cache.layers[layer].shape, *routed[:2], self.cache.lookups[layer].placement.addresses)

    def _decode_in_turns(self, layer: int, routed: Routed) -> torch.Tensor:
        """As many tokens at a time as the ring has room for, if all their experts were to miss."""
        x, ids, weights = routed
        size = (self.cache.store.most_at_once - len(self.helpers.members)) // ids.shape[1]
        if size < 1:
            raise StrataError("The driver pins too little RAM for one token's experts. Close other GPU programs.")
        if len(x) <= size:
            return self._decode(layer, routed)
        outs: list[torch.Tensor] = []
        for rows in (slice(first, first + size) for first in range(0, len(x), size)):
            if outs and layer == 0:  # later layers wait anyway
                self.helpers.wait_for_fills()
            # Copies, since Triton compiles apart for each alignment.
            outs.append(self._decode(layer, (x[rows], ids[rows].clone(), weights[rows].clone())))
        return torch.cat(outs)

    def _decode(self, layer: int, routed: Routed, shared: SharedLane | None = None) -> torch.Tensor:
        """Capturable: misses are fetched and computed on a second stream, beside the hits and the others' shares."""
        lookup, main = self.cache.lookups[layer], self._streams.current_stream()
        is_piece = BreakableCUDAGraphCapture.is_active()  # it ends at the next attention, with its streams joined
        if self._from_disk and 0 < layer < self.cache.num_trunk_layers and not is_piece:  # it may reuse their RAM
            self.helpers.wait_for_fills()
        routed, shares = self.helpers.hand_out(layer, routed, Kind.WINDOW if len(routed[0]) > 1 else Kind.TOKEN)
        # Allocated first: running out of memory before the last fetch would leave a slot that is listed but empty.
        work, out = self._work(layer, routed), torch.empty_like(routed[0])
        likely = guess_experts(self._routers, layer + 1, routed[0], work.ids.shape[1]) if self._looks_ahead else None
        groups = PairGroups.empty(work.ids, self.cache.store.num_experts)
        lookup.place(work.ids, Mode.DECODE, groups=groups)
        if self._from_disk:  # the host has to locate them with the misses
            self.helpers.order_fills(layer)
        if self._cpu or self._from_disk:
            self._to_host.wait_stream(main)
            with self._streams.stream(self._to_host):
                self._ask_host(layer, routed, is_decode=True, likely=likely)
        self._link.wait_stream(self._to_host if self._from_disk else main)  # a fetch waits only for the disk
        with self._streams.stream(self._link):
            fetch(lookup, lookup.placement.fetches)
            work.run_decode(groups, lookup.placement.misses, are_few=True)
        work.run_decode(groups, lookup.placement.hits)
        if not self._from_disk:  # while the other lanes are still busy
            self.helpers.order_fills(layer)
        if self._cpu:
            main.wait_stream(self._to_host)
        cpu = self._await_cpu(layer, following=self._link_wait)
        main.wait_stream(self._link)
        running = self.helpers.wait_for(shares, self._link_wait)
        combine(work.outputs, *routed[1:], cpu, running, list(shares.values()), out, shared.join() if shared else None)
        self.helpers.start_fills()
        if is_piece and shares:
            self.helpers.wait_for_fills()
        if not self._cpu:
            return out

        # The next layer may reuse the RAM that a late fetch reads, or be in another graph.
        must_end_here = self._from_disk or is_piece or layer + 1 >= self.cache.num_trunk_layers
        if not must_end_here:  # any sooner, and reading the CPU's result would queue behind it
            self._link.wait_stream(main)
        with self._streams.stream(self._link):  # crosses the link during the next layer's dense work
            fetch(lookup, lookup.placement.late_fetches)
        if must_end_here:
            main.wait_stream(self._link)
        return out

    def _short_prompt(self, layer: int, routed: Routed) -> torch.Tensor:
        """Only routed experts move. Those of the last tokens stay, since the reply will want them."""
        routed, shares = self.helpers.hand_out(layer, routed, Kind.PROMPT)
        (x, ids, weights), lookup, host = routed, self.cache.lookups[layer], self.cache.layers[layer]
        if len(x) <= self.standing_tokens:
            buffer, num_bytes = self._standing.data_ptr(), len(self._standing)
        else:
            buffer = self.streaming.hold_buffer(num_bytes := self.borrowed_bytes(len(x)))
        size = min(host.num_experts, num_bytes // 2 // host.shape.num_bytes) if buffer else host.num_experts
        line = Line.empty(ids, host.num_experts, size)
        work, out = ExpertPass(host.shape, x, line.ids, line.addresses), torch.empty_like(x)
        # In a small ring, the CPU's experts would all have to be there at once. A loose layer's cannot be fetched.
        if by_host := self._has_small_ring or layer in self.cache.store.loose:
            lookup = lookup._replace(sources=lookup.sources._replace(deal=self._no_deal))
        lookup.place(ids, Mode.SHORT_PROMPT)
        line_up(line, lookup, ids, buffer, size)
        if not by_host:
            self._ask_host(layer, routed, is_decode=False)
        bringing = rounds.by_host(self._uploads, layer, lookup, line) if by_host else rounds.by_kernel(lookup, line)
        stopwatch.start(waited := self._disk_wait if by_host else self._link_wait)
        rounds.run_rounds(work, line, size, *bringing, self._link)
        if self._cpu and not by_host:
            fetch(lookup, lookup.placement.late_fetches)
        stopwatch.stop(waited)
        cpu, running = self._await_cpu(layer), self.helpers.wait_for(shares, None)
        return combine(work.outputs, ids, weights, cpu, running, list(shares.values()), out)

    def _ask_host(self, layer: int, routed: Routed, is_decode: bool, likely: torch.Tensor | None = None) -> None:
        if not self.lane or not (self._cpu or self._from_disk):
            return
        box, lookups = self.lane.box, self.cache.lookups
        guesses = None if likely is None else (likely, lookups[layer + 1])
        mailbox.post(box, layer, lookups[layer], routed, guesses, is_prompt=not is_decode)
        if self._from_disk:
            store = self.cache.store
            mailbox.wait_on_host(box.flags, Flag.LOCATED, self._disk_wait)
            mailbox.await_ram(
                box, lookups[layer], store.table[layer, 1], store.zeros_address, self._disk_wait, is_decode
            )

    def _await_cpu(self, layer: int, following: torch.Tensor | None = None) -> CpuShare | None:
        """A `following` stopwatch is then started."""
        if not self._cpu:
            if following is not None:
                stopwatch.start(following)
            return None
        lookup, box = self.cache.lookups[layer], self._cpu.box
        if self.is_patient:
            mailbox.wait_on_host(box.flags, Flag.COMPUTED, self._cpu_wait)
        mailbox.await_cpu(box, lookup, self._cpu_wait, following)
        return CpuShare(lookup.placement.lanes, lookup.placement.num_on_cpu, box.out)

    def _long_prompt(self, layer: int, routed: Routed) -> torch.Tensor:
        """As soon as a part of this layer is computed, the next that has no place yet starts across the link."""
        host, streaming, is_last = self.cache.layers[layer], self.streaming, layer + 1 == self.cache.num_trunk_layers
        if layer == 0:
            self._begin_long_prompt(routed)
        routed, shares = self.helpers.hand_out(layer, routed, Kind.PROMPT, is_agreed=True)
        (x, ids, _), late, cpu, share = routed, self._held_back, self._prompts_cpu, None
        if cpu:
            on_cpu, late, self._held_back = cpu.deal(layer, x, ids, self._absent, self._held_back)
            share = cpu.hand_out(layer, x, ids, on_cpu)
            self.cache.counters[Counter.ON_CPU] += len(share.experts)
        else:
            self._held_back = np.zeros_like(late)
        if not is_last:  # its last parts get their places only once it has routed
            placeless = slice(NUM_PLACES * self.cache.prefetch_layout.experts_per_part, None)
            self._held_back[placeless] = self._absent[layer + 1, placeless]
        for part in range(NUM_PLACES):
            streaming.send(layer, part, late)
        size = int8_sizes.class_of(ids.numel() // host.num_experts, int8_sizes.PAIRS_PER_EXPERT)
        is_int8 = size in self.int8[host.shape]
        work = self._work(layer, (x, share.ids if share else ids, routed[2]), Int8Pass if is_int8 else ExpertPass)
        groups = PairGroups.empty(work.ids, host.num_experts, LONG_TILE_PAIRS)
        self.cache.lookups[layer].place(work.ids, Mode.LONG_PROMPT, streaming.hold_buffer(), groups)
        for part in range(NUM_PARTS):
            stopwatch.start(self._link_wait)
            streaming.arrived[part].wait()
            stopwatch.stop(self._link_wait)
            if experts := self.cache.prefetch_layout.experts_in(part, host):
                work.run_range(groups, experts)
            if part + NUM_PLACES < NUM_PARTS:
                streaming.send(layer, part + NUM_PLACES, late)
            elif not is_last:
                streaming.send(layer + 1, part + NUM_PLACES - NUM_PARTS, self._absent[layer + 1] & ~self._held_back)
        if cpu and share:
            stopwatch.start(self._cpu_wait)
            cpu.compute(share, work.outputs)
            stopwatch.stop(self._cpu_wait)
        return combine(work.outputs, *routed[1:], None, self.helpers.wait_for(shares, None), list(shares.values()))

    def _begin_long_prompt(self, routed: Routed) -> None:
        streaming, cpu = self.streaming, self.prompt_share
        self._absent = self.cache.absent_experts()[: self.cache.num_trunk_layers]
        if self.is_warming_up:  # zero bytes are zero weights, and need not cross the link
            streaming.zero_buffer()
            self._absent[:] = False
        self.helpers.agree(self._absent, len(routed[0]), streaming.disk_seconds / max(1, streaming.num_bytes))
        self._held_back = self._absent[0]
        takes_part = cpu and cpu.is_possible(routed[1].numel()) and (self.is_warming_up or cpu.pays(self._absent))
        self._prompts_cpu = cpu if takes_part else None
