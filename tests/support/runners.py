"""The tiers on a few tiny layers, without vLLM's model around them."""

import torch

from strata_kernels.cache.fetch import fetch
from strata_kernels.cache.lookup import Counter, Mode
from strata_kernels.host.cpu_team import CpuTeam
from strata_placement.deal import deal_by_share
from strata_vllm.device.host_memory import HostMemory
from strata_vllm.experts.budgeted_store import BudgetedStore
from strata_vllm.experts.cache import ExpertCache
from strata_vllm.experts.gpu_runner import GpuExperts
from strata_vllm.experts.lanes.host import HostLane
from strata_vllm.experts.pools import PAGE_BYTES
from strata_vllm.experts.store import ExpertStore
from tests.support.blocks import relative_error
from tests.support.experts import expected_output, on_disk, random_layer, random_step
from tests.support.host_driver import driver_for
from tests.support.integrity import check_integrity

EXPERTS, TOP_K = 10, 2
TYPES = (("F16",) * 3, ("F32", "F16", "BF16"), ("F16",) * 3)


def make_runner(
    device, slots_per_layer, types=TYPES, share=0, ram_file=None, num_trunk_layers=None, standing=0, **sizes
):
    """With `ram_file`, RAM has room for a few experts of each layer, and the rest is read from there."""
    driver = driver_for(device)
    host = HostMemory(driver)
    layers = [random_layer(host, EXPERTS, kinds, seed=i, **sizes) for i, kinds in enumerate(types)]
    store = BudgetedStore(on_disk(layers, ram_file), host, 500_000) if ram_file else ExpertStore(layers, host)
    cache = ExpertCache(
        driver, store, slots_per_layer * sum(layer.shape.num_bytes for layer in layers) + 1, num_trunk_layers
    )
    cache.grow_to(8 * PAGE_BYTES)
    team = CpuTeam([layer.shape for layer in layers], EXPERTS, 2) if share else None
    lane = HostLane(store, team, host, torch.bfloat16, 80, TOP_K) if share or ram_file else None
    for index in range(len(layers)):
        cache.set_deal(index, deal_by_share(share, EXPERTS))
    routers = [torch.randn(EXPERTS, layer.shape.hidden, device=device) for layer in layers]
    runner = GpuExperts(driver, cache, TOP_K, 4, lane, routers, standing_tokens=standing)
    runner.originals, runner.device = layers, device
    return runner


def run_step(runner, num_tokens, seed):
    steps = [random_step(layer, num_tokens, TOP_K, seed=100 * seed + i) for i, layer in enumerate(runner.originals)]
    outs = [runner(index, *(tensor.to(runner.device) for tensor in step)) for index, step in enumerate(steps)]
    for layer, step, out in zip(runner.originals, steps, outs, strict=True):
        assert relative_error(out, expected_output(layer, *step)) < 1e-2
    check_integrity(runner.cache, runner.cache.store)


def counts(runner):
    return dict(zip(Counter, runner.cache.counters.tolist(), strict=True))


def resident(runner, layer=0):
    return set((~runner.cache.absent_experts()[layer]).nonzero()[0].tolist())


def touch(runner, *experts):
    lookup = runner.cache.lookups[0]
    lookup.place(torch.tensor([experts], dtype=torch.int32, device=runner.device), Mode.DECODE)
    fetch(lookup, lookup.placement.fetches)
