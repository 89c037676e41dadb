"""Build vLLM's KV cache on a buffer of ours.

The runner accepts an allocator only from its own extensible cache, which takes all free memory and never returns it.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from vllm.v1.worker import utils

from strata_patches.replace import require, swapped


@contextmanager
def allocated_from(buffer: torch.Tensor) -> Iterator[None]:
    sizes = []

    def allocate(num_bytes: int, device: torch.device) -> torch.Tensor:
        sizes.append(num_bytes)
        return buffer.view(torch.int8)

    with swapped(utils, "_allocate_kv_cache_buffer", allocate):
        yield
    require(sizes == [buffer.nbytes], "vllm.v1.worker.utils.allocate_kv_cache")
