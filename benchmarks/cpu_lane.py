"""The CPU lane's speed beside RAM's bandwidth on the same threads and, with a GPU, what an idle lane costs a layer."""

import argparse
import statistics
import time
from collections.abc import Callable

import torch

from benchmarks.kernels import EXPERTS, HIDDEN, TOP_K, WIDTH, make_cache, seconds_each
from strata_kernels import ggml
from strata_kernels.cpu_team import CpuTeam
from strata_kernels.experts import ExpertShape
from strata_kernels.quant_types import BY_NAME
from strata_vllm.engine.host_side import default_threads
from strata_vllm.experts.gpu_runner import GpuExperts
from strata_vllm.experts.host import HostExperts
from strata_vllm.experts.host_lane import HostLane
from strata_vllm.experts.store import ExpertStore
from strata_vllm.memory.host import HostMemory

TYPES = (("Q4_K", "Q5_1"), ("IQ3_XXS", "IQ4_NL"), ("Q2_0", "Q2_0"))  # gate and up; down, whose rows fit no K type


def shape_of(gate: str, down: str) -> ExpertShape:
    return ExpertShape(HIDDEN, WIDTH, BY_NAME[gate], BY_NAME[gate], BY_NAME[down])


def median_seconds(run: Callable[[int], object], count: int) -> float:
    times = []
    for i in range(count):
        start = time.perf_counter()
        run(i)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure_type(shape: ExpertShape, num_threads: int) -> str:
    host = HostMemory(None)
    layer = HostExperts(shape, EXPERTS).allocate(host)  # far more than any L3
    for matrices in layer.matrices:
        blocks = ggml.quantize(torch.randn(8, HIDDEN * WIDTH // matrices.num_rows), matrices.qtype).flatten()
        matrices.memory.data.view(-1, len(blocks)).copy_(blocks)
    addresses, team = ExpertStore([layer], host).addresses[0, 0].copy(), CpuTeam([shape], EXPERTS, num_threads)
    memory = [matrices.memory.data for matrices in layer.matrices]

    def read_all(_: int) -> None:
        for part in memory:
            team.read(part)

    ram = sum(map(len, memory)) / median_seconds(read_all, 5)

    x, figures = torch.randn(1, HIDDEN), []
    for count in (1, 4, 8):
        steps, weights = torch.arange(EXPERTS, dtype=torch.int32).view(-1, 1, count).unbind(), torch.ones(1, count)
        seconds = median_seconds(lambda i: team.run(0, addresses, x, steps[i], weights), len(steps))  # noqa: B023
        rate = count * shape.num_bytes / seconds
        figures.append(f"{count} in {seconds * 1e6:.0f} us, {rate / 1e9:.1f} GB/s ({rate / ram:.0%})")
    return f"{shape.gate.name} and {shape.down.name}: RAM {ram / 1e9:.1f} GB/s; experts: {'; '.join(figures)}"


def measure_idle_lane(shape: ExpertShape, num_threads: int) -> str:
    driver, host, cache = make_cache(shape, num_slots=2 * TOP_K)
    lane = HostLane(cache.store, CpuTeam([shape], EXPERTS, num_threads), host, torch.bfloat16, 16, TOP_K)
    x, weights = torch.randn(1, HIDDEN, dtype=torch.bfloat16, device="cuda"), torch.ones(1, TOP_K, device="cuda")
    ids = torch.arange(TOP_K, dtype=torch.int32, device="cuda")[None]

    def time_layer(run: GpuExperts) -> float:
        return seconds_each(lambda _: run(0, x, ids, weights), 48)

    without, idle = (time_layer(GpuExperts(driver, cache, 16, each)) for each in (None, lane))
    return f"A layer of hits: {without * 1e6:.1f} us with no lane, {idle * 1e6:.1f} us with one that is sent nothing"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=default_threads(torch.cuda.is_available()))
    num_threads = parser.parse_args().threads
    torch.set_num_threads(1)  # its own pool would spin beside ours
    print(f"{num_threads} threads")
    for types in TYPES:
        print(measure_type(shape_of(*types), num_threads))
    if torch.cuda.is_available():
        print(measure_idle_lane(shape_of(*TYPES[0]), num_threads))


if __name__ == "__main__":
    main()
