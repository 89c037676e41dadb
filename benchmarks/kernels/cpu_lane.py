"""The CPU lane's speed beside RAM's bandwidth on the same threads and, with a GPU, what an idle lane costs a layer."""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch

from benchmarks.kernels.card import EXPERTS, HIDDEN, TOP_K, WIDTH, make_cache, seconds_each
from strata_kernels.experts.compute import ExpertShape
from strata_kernels.host import dot_products
from strata_kernels.host.cpu_team import CpuTeam
from strata_kernels.host.dot_products import Kernels
from strata_kernels.quants.types import BY_NAME, QuantType
from strata_placement.problem import busy_cores
from strata_vllm.device.host_memory import HostMemory
from strata_vllm.device.machine import allowed_threads
from strata_vllm.experts.gpu_runner import GpuExperts
from strata_vllm.experts.lanes.host import HostLane

# Gate and up; down, whose rows fit no K type.
TYPES = (
    ("Q4_K", "Q5_1"),
    ("IQ3_XXS", "IQ4_NL"),
    ("IQ2_S", "Q2_0"),
    ("IQ3_S", "IQ4_NL"),
    ("Q2_0", "Q2_0"),
    ("NVFP4", "NVFP4"),
    ("FP8_128", "FP8_128"),
)
LOADS = ((1, 1), (4, 1), (16, 1), (4, 2), (4, 4))  # experts, and the tokens of each
POOL_BYTES = 1 << 30  # far more than any L3


def shape_of(gate: str, down: str) -> ExpertShape:
    return ExpertShape(HIDDEN, WIDTH, BY_NAME[gate], BY_NAME[gate], BY_NAME[down])


def median_seconds(run: Callable[[int], object], count: int) -> float:
    times = []
    for i in range(count):
        start = time.perf_counter()
        run(i)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def random_matrix(qtype: QuantType) -> torch.Tensor:
    """Random codes behind each block's leading fp16 factors. ggml takes seconds to get ready to quantize to a grid."""
    blocks = torch.randint(256, (HIDDEN * WIDTH // qtype.block_weights, qtype.block_bytes), dtype=torch.uint8)
    blocks[:, :4] = torch.full((2,), 1e-4, dtype=torch.float16).view(torch.uint8)
    if qtype.is_fp8:  # its factor comes last
        blocks[:, -4:] = torch.tensor([1e-4]).view(torch.uint8)
    return blocks.flatten()


def fill_with_experts(pool: torch.Tensor, shape: ExpertShape) -> np.ndarray:
    """Returns their addresses, [3, experts]."""
    expert = torch.cat([random_matrix(qtype) for qtype in (shape.gate, shape.up, shape.down)])
    count = min(EXPERTS, len(pool) // shape.num_bytes)
    pool[: count * shape.num_bytes].view(count, -1).copy_(expert)
    starts = np.cumsum([0, *shape.matrix_bytes[:2]])
    return pool.data_ptr() + starts[:, None] + shape.num_bytes * np.arange(count)


def seconds_for_experts(team: CpuTeam, addresses: np.ndarray, count: int, num_tokens: int) -> float:
    """Each expert is used once, by all the tokens."""
    x, weights = torch.randn(num_tokens, HIDDEN).bfloat16(), torch.ones(num_tokens, count)
    steps = torch.arange(addresses.shape[1] // count * count, dtype=torch.int32).view(-1, 1, count)
    return statistics.median(team.run_timed(0, addresses, x, ids.repeat(num_tokens, 1), weights)[1] for ids in steps)


def measure_type(shape: ExpertShape, pool: torch.Tensor, num_threads: int, kernels: Kernels) -> str:
    addresses = fill_with_experts(pool, shape)
    team = CpuTeam([shape], addresses.shape[1], num_threads, kernels)
    ram, figures = len(pool) / median_seconds(lambda _: team.read(pool), 5), []
    for count, num_tokens in LOADS:
        seconds = seconds_for_experts(team, addresses, count, num_tokens)
        figures.append(
            f"{count} x {num_tokens}: {seconds * 1e6:.0f} us ({count * shape.num_bytes / seconds / ram:.0%})"
        )
    return f"{shape.gate.name} and {shape.down.name}, {kernels}, RAM {ram / 1e9:.1f} GB/s. {'; '.join(figures)}"


def measure_idle_lane(shape: ExpertShape, num_threads: int) -> str:
    driver, host, cache = make_cache(shape, num_slots=2 * TOP_K)
    lane = HostLane(cache.store, CpuTeam([shape], EXPERTS, num_threads), host, torch.bfloat16, 16, TOP_K)
    x, weights = torch.randn(1, HIDDEN, dtype=torch.bfloat16, device="cuda"), torch.ones(1, TOP_K, device="cuda")
    ids = torch.arange(TOP_K, dtype=torch.int32, device="cuda")[None]

    def time_layer(run: GpuExperts) -> float:
        return seconds_each(lambda _: run(0, x, ids, weights), 48)

    without, idle = (time_layer(GpuExperts(driver, cache, TOP_K, 16, each)) for each in (None, lane))
    return f"A layer of hits: {without * 1e6:.1f} us with no lane, {idle * 1e6:.1f} us with one that is sent nothing"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--threads",
        type=int,
        default=max(1, allowed_threads() - busy_cores(allowed_threads()) * torch.cuda.is_available()),
    )
    usable = dot_products.usable_kernels()
    parser.add_argument("--kernels", nargs="+", choices=usable, default=usable, help="without this, all")
    arguments = parser.parse_args()
    num_threads = arguments.threads
    torch.set_num_threads(1)  # its own pool would spin beside ours
    print(f"{num_threads} threads. Experts x tokens: the time, and the share of RAM's bandwidth")
    pool = HostMemory(None).allocate(POOL_BYTES).data
    for types, kernels in itertools.product(TYPES, arguments.kernels):
        print(measure_type(shape_of(*types), pool, num_threads, kernels))
    if torch.cuda.is_available():
        print(measure_idle_lane(shape_of(*TYPES[0]), num_threads))


if __name__ == "__main__":
    main()
