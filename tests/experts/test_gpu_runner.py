"""The tiers from end to end, without vLLM's model around them."""

import random
import sys
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.eviction import policies
from strata_kernels.cache.lookup import BONUS_STEPS, HALF_LIFE_STEPS, Counter, LayerLookup
from strata_kernels.experts.grouping import CPU_LANE
from strata_kernels.host.cpu_team import CpuTeam
from strata_placement.deal import LaneSpeeds, deal_by_share, deal_by_speed
from strata_vllm.device.host_memory import HostMemory
from strata_vllm.errors import StrataError
from strata_vllm.experts.cache import ExpertCache
from strata_vllm.experts.gpu_runner import GpuExperts
from strata_vllm.experts.lanes.host import HostLane
from strata_vllm.experts.pools import PAGE_BYTES
from strata_vllm.experts.store import ExpertStore
from tests.support.blocks import relative_error
from tests.support.experts import expected_output, random_layer, random_step
from tests.support.host_driver import driver_for
from tests.support.integrity import check_integrity
from tests.support.runners import EXPERTS, TOP_K, TYPES, counts, make_runner, resident, run_step, touch


@pytest.mark.parametrize("slots_per_layer", [0, pytest.param(1, marks=pytest.mark.slow), 3])
def test_decode_is_right_however_small_the_cache(slots_per_layer, device):
    runner = make_runner(device, slots_per_layer)
    for seed, num_tokens in enumerate([1, 3, 1]):
        run_step(runner, num_tokens, seed)

    seen = counts(runner)
    assert seen[Counter.HITS] + seen[Counter.FETCHED] + seen[Counter.IN_PLACE] == 3 * 5 * TOP_K
    assert (seen[Counter.EVICTIONS] > 0) == (slots_per_layer > 0)
    assert seen[Counter.IN_PLACE] > 0


def test_evictions_are_those_of_the_replay_tool(device):
    runner, generator = make_runner(device, 5, [("F16",) * 3]), random.Random(0)
    keys = np.array([[int(EXPERTS * generator.random() ** 2)] for _ in range(60)])
    for (expert,) in keys.tolist():
        touch(runner, expert)

    ranks = np.floor(policies.strata_ranks(keys, 1, HALF_LIFE_STEPS.value, 5 * BONUS_STEPS.value))
    assert counts(runner)[Counter.FETCHED] == pytest.approx(policies.count_misses(keys, ranks, 5, 0), abs=1)  # ties
    assert counts(runner)[Counter.FETCHED] < policies.count_misses(keys, policies.lru_ranks(keys), 5, 0)
    check_integrity(runner.cache, runner.cache.store)


@pytest.mark.parametrize("share", [0.5, 1])
def test_the_cpu_takes_its_share_of_decode_and_short_prompts(share, device):
    runner = make_runner(device, 1, share=share)
    run_step(runner, 3, seed=0)
    in_decode = counts(runner)[Counter.ON_CPU]
    run_step(runner, 7, seed=1)

    seen = counts(runner)
    assert 0 < in_decode < seen[Counter.ON_CPU]
    assert (seen[Counter.FETCHED] + seen[Counter.IN_PLACE] == 0) == (share == 1)
    assert sum(seen[Counter(source)] for source in range(5)) == 3 * 10 * TOP_K


@pytest.mark.parametrize(
    ("cpu_seconds", "on_cpu"), [(5e-6, [0, 1, 2, 3, 4, 5, 9]), (2e-5, [0, 1, 2, 3, 4]), (4e-5, [0, 1, 2, 3]), (1, [])]
)
def test_a_short_prompt_fills_the_cpus_time_with_its_least_busy_experts(cpu_seconds, on_cpu, device):
    runner = make_runner(device, 2, [("F16",) * 3], share=1)
    runner.cache.set_deal(0, replace(deal_by_speed(LaneSpeeds(4e-5, cpu_seconds, 0), 0, EXPERTS), most_pairs=1))
    # The last token's experts are to be cached, so expert 6 crosses the link anyway. Experts 7 and 8 are too busy.
    first, second = [0, 2, 2, 3, 3, 4, 4, 4, 5, 5, 5, 6, 6, 6, 6], [7] * 5 + [8] * 5 + [9] * 4 + [1]
    x, _, weights = random_step(runner.originals[0], len(first), TOP_K)
    step = x, torch.tensor([first, second], dtype=torch.int32).T.contiguous(), weights

    out = runner(0, *(tensor.to(device) for tensor in step))

    assert (runner.cache.lookups[0].placement.lanes == CPU_LANE.value).nonzero().flatten().tolist() == on_cpu
    assert 6 in resident(runner)
    assert relative_error(out, expected_output(runner.originals[0], *step)) < 1e-2
    check_integrity(runner.cache, runner.cache.store)


def test_a_long_prompt_in_warm_up_streams_nothing_and_leaves_no_trace(device, monkeypatch):
    monkeypatch.setattr("strata_placement.cost.calibration.LONG_PAIRS_PER_EXPERT", 1)
    runner = make_runner(device, 0, TYPES[:1])
    run_step(runner, 5, seed=0)
    before, runner.is_warming_up = runner.streaming.num_bytes, True

    out = runner(0, *(tensor.to(device) for tensor in random_step(runner.originals[0], 5, TOP_K, seed=1)))

    assert runner.streaming.num_bytes == before > 0 and not out.any()
    runner.is_warming_up = False
    run_step(runner, 5, seed=2)


def test_a_drafts_layer_is_cached_like_any_other_but_never_staged(device):
    runner = make_runner(device, 2, [("F16",) * 3, ("F32",) * 3], share=0.5, num_trunk_layers=1)
    assert runner.cache.prefetch_layout.num_bytes < EXPERTS * runner.cache.layers[1].shape.num_bytes

    run_step(runner, 7, seed=0)

    assert len(resident(runner, layer=1)) == 2


def test_experts_that_the_cpu_keeps_serving_reach_the_cache(device):
    runner = make_runner(device, 4, [("F16",) * 3], share=1)
    for _ in range(3):
        run_step(runner, 1, seed=0)
    assert (counts(runner)[Counter.ON_CPU], counts(runner)[Counter.HITS]) == (2 + 1, 1 + 2)


@pytest.mark.parametrize(("share", "slots_per_layer"), [(0, 0), (0.5, 2)])
def test_every_kind_of_step_reads_from_disk(share, slots_per_layer, device, tmp_path):
    runner = make_runner(device, slots_per_layer, share=share, ram_file=tmp_path / "experts")
    assert 0 < runner.cache.store.num_resident < 3 * EXPERTS // 2
    runner.cache.start_from()
    for seed, num_tokens in enumerate([2, 7, 80, 1]):
        run_step(runner, num_tokens, seed)
    runner.lane.check()


def test_a_read_error_inside_a_step_is_reported(device, tmp_path):
    runner = make_runner(device, 2, [("F16",) * 3], ram_file=tmp_path / "experts")
    (tmp_path / "experts").write_bytes(b"")

    runner(0, *(tensor.to(device) for tensor in random_step(runner.originals[0], 1, TOP_K))).cpu()

    with pytest.raises(StrataError, match=r"could not be read from .*experts"):
        runner.lane.check()


def test_shrinking_keeps_the_warmest_experts(device):
    runner = make_runner(device, 6, [("F16",) * 3])
    for expert in (0, 1, 2, 3, 4, 5, 1):
        touch(runner, expert)

    runner.cache.pools[0].shrink(3)

    assert resident(runner) == {4, 5, 1}
    check_integrity(runner.cache, runner.cache.store)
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
    check_integrity(runner.cache, runner.cache.store)


def test_a_long_prompt_streams_absent_experts_and_leaves_the_cache_alone(device):
    runner = make_runner(device, 3)
    runner.cache.start_from()
    touch(runner, 5, 8)
    tables = [table.clone() for pool in runner.cache.pools for table in pool.tables]
    absent = zip(runner.cache.layers, runner.cache.absent_experts(), strict=True)
    absent_bytes = sum(layer.shape.num_bytes * mask.sum() for layer, mask in absent)

    run_step(runner, 80, seed=0)

    assert runner.streaming.num_bytes == absent_bytes > 0
    assert all(map(torch.equal, tables, [table for pool in runner.cache.pools for table in pool.tables]))


def test_a_whole_cache_moves_nothing(device):
    runner = make_runner(device, EXPERTS, [("F16",) * 3])
    for num_tokens in (1, 6, 80):
        run_step(runner, num_tokens, seed=0)

    assert runner.streaming.hold_buffer() == runner.streaming.num_bytes == counts(runner)[Counter.FETCHED_BYTES] == 0


@pytest.mark.gpu
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_graph_captured_with_no_slots_follows_the_cache(share, device):
    driver = driver_for(device)
    layer = random_layer(host := HostMemory(driver), 64, ("IQ3_XXS", "Q6_K", "Q5_1"), hidden=512, width=1280)
    store = ExpertStore([layer], host)
    lane = HostLane(store, CpuTeam([layer.shape], 64, 2), host, torch.bfloat16, 16, 4) if share else None
    runner = GpuExperts(driver, ExpertCache(driver, store), 4, 16, lane)
    runner.cache.set_deal(0, deal_by_share(share, 64))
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
        assert relative_error(out, expected_output(layer, *step)) < 2e-2
        check_integrity(runner.cache, runner.cache.store)
    assert min(counts(runner)[name] for name in (Counter.HITS, Counter.FETCHED, Counter.IN_PLACE)) > 0


@pytest.mark.parametrize("name", ["new_empty", "topk"])
def test_running_out_of_memory_in_a_layer_leaves_no_slot_unfilled(name, device, tmp_path, monkeypatch):
    runner = make_runner(device, 3, share=0.5, ram_file=tmp_path / "experts")
    step = [tensor.to(device) for tensor in random_step(runner.originals[0], 2, TOP_K, seed=0)]
    place, allocate = LayerLookup.place, getattr(torch.Tensor, name)

    def fail(*args, **kwargs):
        if sys._getframe(1).f_globals["__name__"].startswith("strata"):  # the interpreter allocates too
            raise torch.OutOfMemoryError
        return allocate(*args, **kwargs)

    def place_and_run_out(*args, **options):
        place(*args, **options)
        monkeypatch.setattr(torch.Tensor, name, fail)

    monkeypatch.setattr(LayerLookup, "place", place_and_run_out)
    with suppress(torch.OutOfMemoryError):
        runner(0, *step)
    monkeypatch.undo()

    assert len(resident(runner)) > 1
    check_integrity(runner.cache, runner.cache.store)
