"""A long prompt's absent experts cross the link most of a layer ahead, into a buffer that prompts borrow."""

from typing import Any

import numpy as np
import torch

from strata_placement.ledger import NUM_PARTS
from strata_vllm.device.driver import Copies, Driver
from strata_vllm.experts.cache import ExpertCache
from strata_vllm.experts.lanes.prefetch import merged_copies
from strata_vllm.experts.lanes.uploads import Uploads


class Streaming:
    def __init__(self, driver: Driver, cache: ExpertCache, uploads: Uploads, link: Any) -> None:
        self.num_bytes, self.disk_seconds = 0, 0.0
        self._device, self._cache, self._uploads, self._link = driver.device, cache, uploads, link
        self._streams = torch.get_device_module(driver.device)
        self._buffer: torch.Tensor | None = None
        self.arrived = [self._streams.Event() for _ in range(NUM_PARTS)]
        self._offsets = [cache.prefetch_layout.offsets(*each) for each in enumerate(cache.layers)]

    @property
    def held_bytes(self) -> int:
        return 0 if self._buffer is None else len(self._buffer)

    def hold_buffer(self, num_bytes: int | None = None) -> int:
        """Its address. It outlives a step, or torch would split it up for smaller tensors."""
        num_bytes = num_bytes or self._cache.prefetch_layout.num_bytes
        if self.held_bytes < num_bytes and not self._cache.is_whole:
            self._buffer = torch.empty(num_bytes, dtype=torch.uint8, device=self._device)
        return 0 if self._buffer is None else self._buffer.data_ptr()

    def release_buffer(self) -> None:
        """Needs an idle device."""
        self._buffer = None

    def zero_buffer(self) -> None:
        if self.hold_buffer():
            assert self._buffer is not None
            self._buffer.zero_()

    def send(self, layer: int, part: int, wanted: np.ndarray) -> None:
        """Those of the mask that lie in this part, once the current stream is done with what it has queued."""
        host, layout = self._cache.layers[layer], self._cache.prefetch_layout
        experts = np.array(layout.experts_in(part, host), dtype=np.int64)
        if not len(experts := experts[wanted[experts]]):
            return
        self.num_bytes += len(experts) * host.shape.num_bytes
        targets = self.hold_buffer() + self._offsets[layer]

        def copies(batch: np.ndarray, sources: np.ndarray) -> Copies:
            return merged_copies(targets[:, batch], sources[:, batch], host.shape.matrix_bytes)

        self._link.wait_stream(self._streams.current_stream())
        with self._streams.stream(self._link):
            self.disk_seconds += self._uploads.queue(layer, experts, copies)
            self.arrived[part].record()
