"""A layer of routed experts on the GPU, in the way that suits the size of the step."""

import numpy as np
import torch

from strata_kernels import stopwatch
from strata_kernels.experts import ExpertPass
from strata_kernels.formats import grid_of
from strata_kernels.grouping import combine, group_pairs
from strata_kernels.lookup import HIT_LANE, MISS_LANE, Mode
from strata_vllm.experts.cache import ExpertCache
from strata_vllm.experts.staging import NUM_PARTS
from strata_vllm.memory.driver import Driver

# From this many pairs per expert, a chunk routes to nearly all of them, and there is no point in waiting to see which.
LONG_PAIRS_PER_EXPERT = 16


class GpuExperts:
    """Layers run in order, on one stream."""

    def __init__(self, driver: Driver, cache: ExpertCache, max_decode_tokens: int) -> None:
        self.cache = cache
        self.max_decode_tokens = max_decode_tokens
        self.link_wait = torch.zeros(2, dtype=torch.int64, device=driver.device)  # a stopwatch
        self.streamed_bytes = 0
        self._driver = driver
        self._streams = torch.get_device_module(driver.device)
        self._link = self._streams.Stream(priority=-1)
        self._staging: torch.Tensor | None = None
        self._absent: list[np.ndarray] = []
        self._arrived = [self._streams.Event() for _ in range(NUM_PARTS)]
        for layer in cache.layers:
            for matrices in layer.matrices:
                grid_of(matrices.qtype, driver.device)

    def __call__(self, layer: int, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        host, lookup = self.cache.layers[layer], self.cache.lookups[layer]
        work = ExpertPass(host.shape, x, ids, lookup.placement.addresses)
        if len(x) <= self.max_decode_tokens:
            self._decode(layer, work)
            return combine(work.outputs, ids, weights, self.link_wait)
        if ids.numel() < LONG_PAIRS_PER_EXPERT * host.num_experts:
            self._short_prompt(layer, work)
        else:
            self._long_prompt(layer, work)
        return combine(work.outputs, ids, weights)

    def hold_staging(self) -> int:
        """The staging buffer's address. It outlives a step, or torch would split it up for smaller tensors."""
        if self._staging is None and not self.cache.is_whole:
            self._staging = torch.empty(self.cache.staging.num_bytes, dtype=torch.uint8, device=self._driver.device)
        return 0 if self._staging is None else self._staging.data_ptr()

    def release_staging(self) -> None:
        """Needs an idle device."""
        self._staging = None

    def _decode(self, layer: int, work: ExpertPass) -> None:
        """Capturable: misses are fetched and computed on a second stream, beside the hits."""
        lookup, main = self.cache.lookups[layer], self._streams.current_stream()
        lookup.place(work.ids, Mode.DECODE)
        self._link.wait_stream(main)
        with self._streams.stream(self._link):
            lookup.fetch()
            work.run_lane(lookup.placement.lanes, MISS_LANE)
        work.run_lane(lookup.placement.lanes, HIT_LANE)
        stopwatch.start(self.link_wait)
        main.wait_stream(self._link)

    def _short_prompt(self, layer: int, work: ExpertPass) -> None:
        """Only routed experts move. Those of the last tokens stay, since the reply will want them."""
        lookup, num_experts = self.cache.lookups[layer], self.cache.layers[layer].num_experts
        num_admitted_tokens = self.cache.num_slots // len(self.cache.layers) // work.ids.shape[1]
        lookup.place(work.ids, Mode.SHORT_PROMPT, self.hold_staging(), num_admitted_tokens)
        groups = group_pairs(work.ids, num_experts, pairs_per_tile=32)
        stopwatch.start(self.link_wait)
        lookup.fetch()
        stopwatch.stop(self.link_wait)
        work.run_range(groups, range(num_experts))

    def _long_prompt(self, layer: int, work: ExpertPass) -> None:
        """As soon as a part of this layer is computed, the same part of the next starts across the link."""
        host = self.cache.layers[layer]
        if layer == 0:
            self._absent = self.cache.absent_experts()
            for part in range(NUM_PARTS):
                self._stream(0, part)
        self.cache.lookups[layer].place(work.ids, Mode.LONG_PROMPT, self.hold_staging())
        groups = group_pairs(work.ids, host.num_experts, pairs_per_tile=128)
        for part in range(NUM_PARTS):
            stopwatch.start(self.link_wait)
            self._arrived[part].wait()
            stopwatch.stop(self.link_wait)
            if experts := self.cache.staging.experts_in(part, host):
                work.run_range(groups, experts)
            if layer + 1 < len(self.cache.layers):
                self._stream(layer + 1, part)

    def _stream(self, layer: int, part: int) -> None:
        copies = self.cache.staging.copies(part, self.cache.layers[layer], self._absent[layer], self.hold_staging())
        self.streamed_bytes += sum(num_bytes for _, _, num_bytes in copies)
        self._link.wait_stream(self._streams.current_stream())
        with self._streams.stream(self._link):
            self._driver.upload(copies)
            self._arrived[part].record()
