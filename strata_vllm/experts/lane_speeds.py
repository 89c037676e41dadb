"""Measures the link and the CPU on this machine's own experts, each while the other is busy: they share the RAM."""

import statistics
import threading
import time

import numpy as np
import torch

from strata_kernels.cpu_team import CpuTeam
from strata_placement.deal import LaneSpeeds
from strata_vllm.experts.store import ExpertStore
from strata_vllm.memory.driver import Driver

REPEATS, FEW = 7, 6
KERNEL_SLOWDOWN = 1.1  # the fetch kernel against the copy engine that is timed here
MAILBOX_SECONDS = 8e-6  # posting, and reading the result back


def measure_lanes(driver: Driver, store: ExpertStore, team: CpuTeam, layer: int) -> LaneSpeeds:
    shape = store.layers[layer].shape
    experts = np.arange(min(store.num_experts, REPEATS * (FEW + 1)))
    addresses = store.locate(layer, experts, keep=False)
    target = torch.empty(max(shape.matrix_bytes), dtype=torch.uint8, device=driver.device)
    x, turn = torch.randn(1, shape.hidden, device="cpu"), 0
    copies = [
        (target.data_ptr(), int(addresses[matrix, expert]), size)
        for expert in experts[-2 * FEW :]
        for matrix, size in enumerate(shape.matrix_bytes)
    ]

    def compute(count: int) -> float:
        nonlocal turn
        ids, turn = torch.arange(turn, turn + count, dtype=torch.int32)[None] % len(experts), turn + count
        weights, start = torch.ones(1, count), time.perf_counter()
        team.run(layer, addresses, x, ids, weights)
        return time.perf_counter() - start

    def beside_the_link(count: int) -> float:
        driver.upload(copies)
        seconds = compute(count)
        driver.synchronize()
        return seconds

    def fetch() -> float:
        beside = threading.Thread(target=compute, args=(2 * FEW,))
        start = time.perf_counter()
        driver.upload(copies)
        beside.start()
        driver.synchronize()
        seconds = time.perf_counter() - start
        beside.join()
        return seconds / (len(copies) // 3)

    compute(FEW)  # wakes the threads
    one, few = (statistics.median(beside_the_link(count) for _ in range(REPEATS)) for count in (1, FEW))
    each = max(few - one, few / 2) / (FEW - 1)
    return LaneSpeeds(KERNEL_SLOWDOWN * min(fetch() for _ in range(3)), each, max(0, one - each) + MAILBOX_SECONDS)
