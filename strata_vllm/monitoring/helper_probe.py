"""What the monitor sees of a helper card."""

from collections.abc import Iterator
from dataclasses import asdict

import torch

from strata_kernels.helper.tables import HelperCounter
from strata_vllm.device.host_memory import HostMemory
from strata_vllm.memory.helper import HelperMemory
from strata_vllm.spec import metrics
from strata_vllm.spec.metrics import Sample


class HelperProbe:
    """The counters are on the stage's device. Its probe copies them out with its own."""

    def __init__(self, memory: HelperMemory, host: HostMemory) -> None:
        self.memory = memory
        self._sources = memory.helper.cache.counters, memory.helper.stopwatch
        self._counters, self._stopwatch = (
            host.allocate(tensor.nbytes).data.view(torch.int64).copy_(tensor) for tensor in self._sources
        )
        self._counts_at_start, self._waited_at_start = self._counters.tolist(), int(self._stopwatch[1])

    @property
    def is_awaited(self) -> bool:
        return bool(self._stopwatch[0])

    def count(self, counter: HelperCounter) -> int:
        """Warm-up does not count."""
        return int(self._counters[counter]) - self._counts_at_start[counter]

    def copy_out(self) -> None:
        for target, source in zip((self._counters, self._stopwatch), self._sources, strict=True):
            target.copy_(source, non_blocking=True)

    def samples(self) -> Iterator[Sample]:
        memory, gpu = self.memory, self.memory.gauge.card.label
        yield metrics.ROUTED.sample(self.count(HelperCounter.TAKEN), gpu=gpu, source="vram")
        yield metrics.MOVED.sample(self.count(HelperCounter.FILLED_BYTES), gpu=gpu, way="fetched")
        yield metrics.WAITED.sample((int(self._stopwatch[1]) - self._waited_at_start) / 1e9, gpu=gpu, lane="helper")
        yield metrics.EVICTIONS.sample(self.count(HelperCounter.EVICTIONS), gpu=gpu)
        yield metrics.SLOTS.sample(memory.helper.cache.num_slots, gpu=gpu)
        yield metrics.SHED.sample(memory.pages_shed, gpu=gpu)
        yield metrics.FREE.sample(memory.gauge.free_bytes(), gpu=gpu)
        yield metrics.LOWEST_FREE.sample(memory.gauge.lowest_free, gpu=gpu)
        for item, num_bytes in asdict(memory.ledger()).items():
            yield metrics.LEDGER.sample(num_bytes, gpu=gpu, item=item)
