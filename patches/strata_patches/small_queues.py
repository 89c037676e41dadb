"""Fit vLLM's message queues into the 64 MiB of /dev/shm that Docker gives.

It takes 160 MiB for the engine's queue and 240 for each worker's, and has a setting only for the first. A message that
is larger than a chunk goes through the queue's socket instead.
"""

import inspect
from typing import Any

from vllm import envs
from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

from strata_patches.replace import replace

CHUNK_BYTES = 256 << 10  # a queue has ten


def apply() -> None:
    @replace(MessageQueue, "__init__", expects=("max_chunk_bytes",))
    def init(stock: Any, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(stock).bind(*args, **kwargs)
        if not envs.is_set("VLLM_MQ_MAX_CHUNK_BYTES_MB"):
            given.arguments["max_chunk_bytes"] = CHUNK_BYTES
        stock(*given.args, **given.kwargs)
