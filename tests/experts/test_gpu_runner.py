"""The tiers from end to end, without vLLM's model around them."""

import random

import pytest
import torch

from strata_kernels.lookup import Counter, Mode
from strata_vllm.experts.cache import PAGE_BYTES, ExpertCache
from strata_vllm.experts.gpu_runner import GpuExperts
from strata_vllm.memory.host import HostMemory
from tests.support.blocks import relative_error
from tests.support.experts import expected_output, random_layer, random_step
from tests.support.host_driver import driver_for

EXPERTS, TOP_K = 10, 2


def make_runner(device, slots_per_layer, types=(("F16",) * 3, ("F32", "F16", "BF16"), ("F16",) * 3)):
    driver = driver_for(device)
    layers = [random_layer(HostMemory(driver), EXPERTS, kinds, seed=i) for i, kinds in enumerate(types)]
    cache = ExpertCache(driver, layers, slots_per_layer * sum(layer.shape.num_bytes for layer in layers) + 1)
    cache.grow_to(8 * PAGE_BYTES)
    return GpuExperts(driver, cache, max_decode_tokens=4)


def run_step(runner, num_tokens, seed):
    for index, layer in enumerate(runner.cache.layers):
        step = random_step(layer, num_tokens, TOP_K, seed=100 * seed + index)
        out = runner(index, *(tensor.to(runner.link_wait.device) for tensor in step))
        assert relative_error(out, expected_output(layer, *step)) < 1e-2
    runner.cache.check_integrity()


def counts(runner):
    return dict(zip(Counter, runner.cache.counters.tolist(), strict=True))


def resident(runner, layer=0):
    return set((~runner.cache.absent_experts()[layer]).nonzero()[0].tolist())


def touch(runner, *experts):
    lookup = runner.cache.lookups[0]
    lookup.place(torch.tensor([experts], dtype=torch.int32, device=runner.link_wait.device), Mode.DECODE)
    lookup.fetch()


@pytest.mark.parametrize("slots_per_layer", [0, 1, 3])
def test_decode_is_right_however_small_the_cache(slots_per_layer, device):
    runner = make_runner(device, slots_per_layer)
    for seed, num_tokens in enumerate([1, 3, 1]):
        run_step(runner, num_tokens, seed)

    seen = counts(runner)
    assert seen[Counter.HITS] + seen[Counter.FETCHED] + seen[Counter.IN_PLACE] == 3 * 5 * TOP_K
    assert (seen[Counter.EVICTIONS] > 0) == (slots_per_layer > 0)
    assert seen[Counter.IN_PLACE] > 0


def test_the_least_recently_used_expert_goes(device):
    runner, model, generator = make_runner(device, 5, [("F16",) * 3]), {}, random.Random(0)
    for now in range(25):
        expert = generator.randrange(EXPERTS)
        model[expert] = now
        model = dict(sorted(model.items(), key=lambda item: item[1])[-5:])
        touch(runner, expert, -1, expert)
        assert resident(runner) == set(model)
    runner.cache.check_integrity()


def test_shrinking_keeps_the_warmest_experts(device):
    runner = make_runner(device, 6, [("F16",) * 3])
    for expert in (0, 1, 2, 3, 4, 5, 1):
        touch(runner, expert)

    runner.cache.pools[0].shrink(3)

    assert resident(runner) == {4, 5, 1}
    runner.cache.check_integrity()
    runner.cache.shrink_to(0)
    assert runner.cache.num_bytes == 0
    run_step(runner, 1, seed=0)


def test_a_short_prompt_moves_only_its_absent_experts_once(device):
    runner = make_runner(device, 4, [("F16",) * 3])
    touch(runner, 0, 1)
    layer, before = runner.cache.layers[0], counts(runner)[Counter.FETCHED_BYTES]
    x, ids, weights = random_step(layer, 6, TOP_K)
    ids[:] = torch.tensor([[0, 2], [2, 3], [3, 4], [4, 2], [0, 7], [7, 8]])

    out = runner(0, x.to(device), ids.to(device), weights.to(device))

    assert relative_error(out, expected_output(layer, x, ids, weights)) < 1e-2
    assert counts(runner)[Counter.FETCHED_BYTES] - before == 5 * layer.shape.num_bytes
    assert resident(runner) == {0, 1, 7, 8}
    runner.cache.check_integrity()


def test_a_long_prompt_streams_absent_experts_and_leaves_the_cache_alone(device):
    runner = make_runner(device, 3)
    runner.cache.fill()
    touch(runner, 5, 8)
    tables = [table.clone() for pool in runner.cache.pools for table in pool.tables]
    absent = zip(runner.cache.layers, runner.cache.absent_experts(), strict=True)
    absent_bytes = sum(layer.shape.num_bytes * mask.sum() for layer, mask in absent)

    run_step(runner, 80, seed=0)

    assert runner.streamed_bytes == absent_bytes > 0
    assert all(map(torch.equal, tables, [table for pool in runner.cache.pools for table in pool.tables]))


def test_a_whole_cache_moves_nothing(device):
    runner = make_runner(device, EXPERTS, [("F16",) * 3])
    for num_tokens in (1, 6, 80):
        run_step(runner, num_tokens, seed=0)

    assert runner.hold_staging() == runner.streamed_bytes == counts(runner)[Counter.FETCHED_BYTES] == 0


@pytest.mark.gpu
def test_a_graph_captured_with_no_slots_follows_the_cache(device):
    driver = driver_for(device)
    layer = random_layer(HostMemory(driver), 64, ("IQ3_XXS", "Q6_K", "Q5_1"), hidden=512, width=1280)
    runner = GpuExperts(driver, ExpertCache(driver, [layer]), max_decode_tokens=16)
    inputs = [tensor.to(device) for tensor in random_step(layer, 16, 4)]
    runner(0, *inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = runner(0, *inputs)

    for seed, num_pages in enumerate([0, 1, 1, 3, 1, 2, 2, 0]):
        driver.synchronize()
        runner.cache.shrink_to(num_pages * PAGE_BYTES)
        runner.cache.grow_to(num_pages * PAGE_BYTES)
        step = random_step(layer, 16, 4, seed)
        for target, source in zip(inputs, step, strict=True):
            target.copy_(source)
        graph.replay()
        assert relative_error(out, expected_output(layer, *step)) < 1e-2
        runner.cache.check_integrity()
    assert min(counts(runner)[name] for name in (Counter.HITS, Counter.FETCHED, Counter.IN_PLACE)) > 0
