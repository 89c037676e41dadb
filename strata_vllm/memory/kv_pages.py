"""vLLM's KV cache and recurrent state, with memory behind only the blocks that hold something."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig

from strata_vllm.device.driver import Driver
from strata_vllm.device.pages import PagedRange

_NULL_BLOCK = 0
LEAST_PAGES_PER_BLOCK = 4


class KvPages:
    row_bytes = 0  # the scheduler counts a step's blocks itself

    def __init__(self, driver: Driver, config: KVCacheConfig, layers_outermost: bool, extra_bytes: int = 0) -> None:
        """`extra_bytes` follow vLLM's blocks in the range."""
        tensors = config.kv_cache_tensors
        size, stride = tensors[0].size, tensors[0].block_stride
        self.block_bytes = size // config.num_blocks
        # Block b is the bytes from `offset + b * stride` in each (offset, stride) segment.
        if layers_outermost:
            self._segments = {
                (tensor.offset + layer * tensor.layer_stride, tensor.block_stride)
                for tensor in tensors
                for layer in range(len(tensor.layers))
            }
        else:
            self._segments = {(offset, stride) for offset in range(0, size, config.num_blocks * stride)}
        # A page takes as long to move whatever its size, and a run of blocks wastes about one.
        granules = min(stride for _, stride in self._segments) // LEAST_PAGES_PER_BLOCK // driver.granule
        page_bytes = driver.granule << max(0, granules.bit_length() - 1)
        self.range = PagedRange(driver, size + extra_bytes, page_bytes, forgiving=True)
        self.keep_only([])
        self.range.back(self.wanted)

    @property
    def wanted_bytes(self) -> int:
        return len(self.wanted) * self.range.page_bytes

    def most_bytes(self, blocks_by_group: Sequence[int]) -> tuple[int, int]:
        """For a request with so many, and for all requests."""
        return sum(blocks_by_group) * self.block_bytes, len(self.range.tensor)

    def pages_for(self, num_tokens: int, has_prompt: bool) -> set[int]:
        return self.wanted

    def use(self, blocks: Collection[int]) -> None:
        if blocks:
            self._blocks.update(blocks)
            self.wanted |= self._pages_of(blocks)

    def keep_only(self, blocks: Collection[int]) -> None:
        self._blocks = {_NULL_BLOCK, *blocks}
        self.wanted = self._pages_of(self._blocks)

    def spare(self, blocks: Collection[int]) -> None:
        if not self._blocks.isdisjoint(blocks):
            self.keep_only(self._blocks.difference(blocks))

    def _pages_of(self, blocks: Collection[int]) -> set[int]:
        ids = np.unique(np.fromiter(blocks, np.int64))
        breaks = np.flatnonzero(np.diff(ids) > 1)
        runs = list(zip(ids[np.r_[0, breaks + 1]].tolist(), (ids[np.r_[breaks, -1]] + 1).tolist(), strict=True))
        page = self.range.page_bytes
        return {
            index
            for offset, stride in self._segments
            for first, end in runs
            for index in range((offset + first * stride) // page, (offset + end * stride - 1) // page + 1)
        }


def new_blocks(step: SchedulerOutput) -> Iterator[int]:
    """Every block that this step is the first to tell the worker of."""
    tables = [request.block_ids for request in step.scheduled_new_reqs] + step.scheduled_cached_reqs.new_block_ids
    for table in filter(None, tables):
        for group in table:
            yield from group
    yield from step.new_block_ids_to_zero or ()
    for copy in step.kv_cache_block_copies or ():
        yield copy.dst_block_id
    for by_request in (step.mamba_prefill_checkpoints or {}).values():  # states from inside a chunk are in no table
        yield from (block for _, block in by_request.values())
