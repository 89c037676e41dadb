"""The stages as a group. They meet over gloo, which after their start carries only what passes between machines."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
from tqdm import tqdm
from vllm.distributed import get_pp_group
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

from strata_patches import node_queues, small_queues, unnamed_queues
from strata_vllm.spec.launch import Assignment

START_SECONDS = 1800

T = TypeVar("T")


def join(worker: Any, assignments: Sequence[Assignment]) -> None:
    """Call before vLLM's `init_device`, which keeps the groups that it finds and so makes no NCCL communicator."""
    os.environ.update(
        VLLM_PP_LAYER_PARTITION=",".join(str(len(each.layers)) for each in assignments),
        VLLM_DISABLE_PYNCCL="1",
        VLLM_DISTRIBUTED_USE_SPLIT_GROUP="0",
    )
    small_queues.apply()
    unnamed_queues.apply()
    tqdm.set_lock(threading.RLock())  # its own is a semaphore in /dev/shm
    worker.local_rank = 0  # vLLM takes it for the device
    if (parallel := worker.parallel_config).nnodes > 1:  # node 0 has had a store at that port since the nodes met
        node_queues.apply(parallel.local_world_size)
        patience = timedelta(seconds=START_SECONDS)
        store = torch.distributed.TCPStore(parallel.master_addr, parallel.master_port, timeout=patience)
        torch.distributed.init_process_group("gloo", store=store, rank=worker.rank, world_size=len(assignments))
    init_worker_distributed_environment(worker.vllm_config, worker.rank, worker.distributed_init_method, 0, "gloo")


def gather(value: T) -> list[T]:
    """Every stage's value, in their order. It returns once all have called it."""
    group = get_pp_group()
    values = [value] * group.world_size
    with torch.inference_mode(False):  # gloo's own threads write the result
        torch.distributed.all_gather_object(values, value, group=group.cpu_group)
    return values


@contextmanager
def one_at_a_time() -> Iterator[None]:
    """Each stage runs the block while the others wait."""
    group = get_pp_group()
    for _ in range(group.rank_in_group + 1):
        group.barrier()
    yield
    for _ in range(group.world_size - group.rank_in_group):
        group.barrier()
