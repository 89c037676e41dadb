"""A short prompt's misses pass through a buffer that is smaller than they are."""

import pytest
import torch

from strata_kernels.cache.lookup import Counter
from strata_kernels.host.cpu_team import CpuTeam
from strata_placement.deal import deal_by_share
from strata_vllm.device.host_memory import HostMemory
from strata_vllm.experts.cache import ExpertCache
from strata_vllm.experts.gpu_runner import GpuExperts
from strata_vllm.experts.lanes.host import HostLane
from strata_vllm.experts.pools import PAGE_BYTES
from strata_vllm.experts.store import ExpertStore
from tests.support.blocks import relative_error
from tests.support.capture import Capture
from tests.support.experts import expected_output, random_layer, random_step
from tests.support.host_driver import driver_for
from tests.support.integrity import check_integrity
from tests.support.runners import EXPERTS, TOP_K, counts, make_runner, resident, touch

ONE_LAYER = [("F16",) * 3]


@pytest.mark.parametrize("standing", [0, 40])
def test_more_misses_than_the_buffer_holds_and_an_expert_with_two_tiles(standing, device):
    runner = make_runner(device, 2, ONE_LAYER, standing=standing)
    touch(runner, 3, 4)
    layer, before = runner.originals[0], counts(runner)[Counter.FETCHED_BYTES]
    x, ids, weights = random_step(layer, 36, TOP_K)
    ids[:, 0], ids[:, 1] = 0, 1 + torch.arange(36) % (EXPERTS - 1)

    out = runner(0, x.to(device), ids.to(device), weights.to(device))

    assert relative_error(out, expected_output(layer, x, ids, weights)) < 1e-2
    assert counts(runner)[Counter.FETCHED_BYTES] - before == 8 * layer.shape.num_bytes
    assert runner.streaming.held_bytes == (0 if standing else 4 * layer.shape.num_bytes)


def test_the_last_tokens_before_the_padding_keep_their_experts(device):
    runner = make_runner(device, 2, ONE_LAYER, standing=8)
    x, ids, weights = random_step(runner.originals[0], 8, TOP_K)
    ids[:] = torch.tensor([[0, 1], [2, 3], [4, 5], [0, 2], [7, 8], *[[-1, -1]] * 3])

    out = runner(0, x.to(device), ids.to(device), weights.to(device))

    assert relative_error(out[:5], expected_output(runner.originals[0], x[:5], ids[:5], weights[:5])) < 1e-2
    assert resident(runner) == {7, 8} and not out[5:].any()
    check_integrity(runner.cache, runner.cache.store)


@pytest.mark.skipif(torch.cuda.is_available(), reason="its streams stand in for the interpreter's")
def test_a_captured_layer_ends_with_its_streams_joined(monkeypatch):
    capture = Capture(monkeypatch, is_piece=True)
    runner = make_runner(torch.device("cpu"), 2, ONE_LAYER, share=0.5, standing=6)

    capture.begin()
    runner(0, *random_step(runner.originals[0], 6, TOP_K))

    assert len(capture.members) == 2 and capture.is_joined


def test_a_loose_layer_keeps_only_larger_steps_out_of_their_graphs(device):
    runner = make_runner(device, 2, ONE_LAYER, standing=8)
    assert runner.can_replay(8)
    runner.cache.store.loose.append(0)
    assert runner.can_replay(4) and not runner.can_replay(5)


@pytest.mark.gpu
@pytest.mark.parametrize("share", [0, 0.3])
def test_a_graph_captured_with_no_slots_follows_the_cache(share, device):
    driver = driver_for(device)
    layer = random_layer(host := HostMemory(driver), 96, ("Q8_0", "Q8_0", "Q5_1"), hidden=512, width=640)
    store = ExpertStore([layer], host)
    lane = HostLane(store, CpuTeam([layer.shape], 96, 2), host, torch.bfloat16, 256, 4) if share else None
    runner = GpuExperts(driver, ExpertCache(driver, store), 4, 16, lane, standing_tokens=256)
    runner.cache.set_deal(0, deal_by_share(share, 96))
    inputs = [tensor.to(device) for tensor in random_step(layer, 256, 4)]
    runner(0, *inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = runner(0, *inputs)

    for seed, (num_pages, length) in enumerate([(0, 256), (1, 70), (2, 200), (1, 17), (2, 256), (0, 99)]):
        driver.synchronize()
        runner.cache.shrink_to(num_pages * PAGE_BYTES)
        runner.cache.grow_to(num_pages * PAGE_BYTES)
        step = random_step(layer, length, 4, seed)
        inputs[1].fill_(-1)
        for target, source in zip(inputs, step, strict=True):
            target[:length].copy_(source)
        graph.replay()
        assert relative_error(out[:length], expected_output(layer, *step)) < 2e-2
        check_integrity(runner.cache, runner.cache.store)
    assert min(counts(runner)[name] for name in (Counter.HITS, Counter.FETCHED)) > 0
    assert (counts(runner)[Counter.ON_CPU] > 0) == (share > 0)
