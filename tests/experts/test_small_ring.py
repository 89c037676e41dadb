"""A driver that pins less than one layer's experts, as under WSL2."""

import ctypes
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from strata_kernels.experts.compute import ExpertShape
from strata_kernels.host.cpu_team import CpuTeam
from strata_kernels.quants.types import BY_NAME
from strata_placement.deal import deal_by_share
from strata_placement.sizes import GIB, MIB
from strata_vllm.device.host_memory import HostMemory
from strata_vllm.errors import StrataError
from strata_vllm.experts.budgeted_store import BudgetedStore
from strata_vllm.experts.cache import ExpertCache
from strata_vllm.experts.gpu_runner import GpuExperts
from strata_vllm.experts.host import HostExperts
from strata_vllm.experts.lanes.host import HostLane
from strata_vllm.experts.lanes.speeds import measure_lanes
from strata_vllm.experts.lanes.uploads import Uploads
from strata_vllm.experts.pools import PAGE_BYTES
from strata_vllm.experts.store import ExpertStore
from strata_vllm.layers.weights import ModelWeights
from tests.support.blocks import relative_error
from tests.support.experts import expected_output, on_disk, random_layer, random_step
from tests.support.host_driver import HostDriver, driver_for, limit_pinning
from tests.support.integrity import check_integrity

MARGIN = 128 * MIB
Q4_K_EXPERT = ExpertShape(2560, 768, *(BY_NAME[name] for name in ("Q4_K", "Q4_K", "Q5_1")))  # 3.5 MiB


def small_ring(driver, layers, file, ring_size, monkeypatch):
    """Its store, and the memory that is left, which has no limit."""
    monkeypatch.setattr("strata_vllm.experts.budgeted_store.SMALLEST_RING", ring_size)
    store = BudgetedStore(on_disk(layers, file), host := HostMemory(driver), 0, may_cache=True)
    assert store.most_at_once == ring_size
    return store, host


@pytest.mark.parametrize(("share", "slots"), [pytest.param(0, 0, marks=pytest.mark.slow), (0.5, 7)])
def test_every_kind_of_step_passes_through_a_small_ring(share, slots, device, tmp_path, monkeypatch):
    monkeypatch.setattr("strata_placement.cost.calibration.LONG_PAIRS_PER_EXPERT", 2)
    driver = driver_for(device)
    layers = [random_layer(HostMemory(None), 12, seed=seed) for seed in range(2)]
    store, host = small_ring(driver, layers, tmp_path / "experts", 5, monkeypatch)
    cache = ExpertCache(driver, store, 2 * slots * layers[0].shape.num_bytes + 1)
    team = CpuTeam([layer.shape for layer in layers], 12, 1) if share else None
    runner = GpuExperts(driver, cache, 2, 5, HostLane(store, team, host, torch.bfloat16, 16, 2))
    cache.grow_to(8 * PAGE_BYTES)
    cache.start_from()
    for index in range(2):
        cache.set_deal(index, deal_by_share(share, 12))

    for seed, num_tokens in enumerate([5, 9, 12, 1]):
        for index, layer in enumerate(layers):
            step = random_step(layer, num_tokens, 2, seed=10 * seed + index)
            out = runner(index, *(tensor.to(device) for tensor in step))
            assert relative_error(out, expected_output(layer, *step)) < 1e-2
        check_integrity(cache, cache.store)
    runner.lane.check()
    assert not team or measure_lanes(driver, store, team, 0).cpu > 0


@pytest.mark.gpu
def test_a_graph_takes_its_tokens_through_the_ring_in_turns(device, tmp_path, monkeypatch):
    driver, layer = driver_for(device), random_layer(HostMemory(None), 64, ("Q8_0",) * 3, hidden=512, width=512)
    store, host = small_ring(driver, [layer], tmp_path / "experts", 16, monkeypatch)
    lane = HostLane(store, CpuTeam([layer.shape], 64, 2), host, torch.bfloat16, 256, 4)
    runner = GpuExperts(driver, ExpertCache(driver, store), 4, 16, lane)
    runner.cache.set_deal(0, deal_by_share(0.3, 64))
    runner.cache.grow_to(PAGE_BYTES)
    inputs = [tensor.to(device) for tensor in random_step(layer, 16, 4)]
    runner(0, *inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = runner(0, *inputs)

    for seed in range(4):
        step, prompt = random_step(layer, 16, 4, seed), random_step(layer, (100, 300)[seed % 2], 4, seed)
        for target, source in zip(inputs, step, strict=True):
            target.copy_(source)
        graph.replay()
        prompt_out = runner(0, *(tensor.to(device) for tensor in prompt))
        assert relative_error(out, expected_output(layer, *step)) < 2e-2
        assert relative_error(prompt_out, expected_output(layer, *prompt)) < 2e-2
        check_integrity(runner.cache, runner.cache.store)
    lane.check()


def test_the_ring_is_not_refilled_under_a_copy_that_is_still_queued(tmp_path, monkeypatch):
    """The stand-in makes each copy as late as CUDA may: when an event after it is waited for."""

    class Event:
        def record(self):
            self.position = len(queued)

        def synchronize(self):
            while len(made) < self.position:
                made.append(ctypes.string_at(*queued[len(made)][1:]))

    driver, queued, made = HostDriver(), [], []
    layer = random_layer(HostMemory(None), 23)
    store, gates = small_ring(driver, [layer], tmp_path / "experts", 7, monkeypatch)[0], layer.matrices[0]
    driver.upload = queued.extend
    monkeypatch.setattr(torch.cpu, "Event", Event)

    uploads = Uploads(driver, store)
    for experts in np.split(np.arange(23), [5, 6]):
        uploads.queue(
            0, experts, lambda batch, at: [(0, address, gates.num_bytes) for address in at[0, batch].tolist()]
        )
    (last := Event()).record()
    last.synchronize()

    assert b"".join(made) == gates.memory.data.numpy().tobytes()


def load(limit, file, num_layers=2, num_experts=512, embedding_bytes=340 * MIB):
    """As a worker does, at a real model's sizes. Nothing is read but the embedding, which is a hole in a file."""
    driver = limit_pinning(HostDriver(), limit)
    host, layer_bytes = HostMemory(driver), num_experts * Q4_K_EXPERT.num_bytes
    host.keep_margin(MARGIN)
    weights = ModelWeights(
        SimpleNamespace(spec=SimpleNamespace(ring_bytes=lambda *_, **__: layer_bytes)), host, driver.device, None
    )
    file.touch()
    embedding = weights.hold_embedding(embedding_bytes)
    for _ in range(num_layers):
        weights.expert_layers.append(layer := HostExperts(Q4_K_EXPERT, num_experts))
        layer.paths[:] = file
        weights.hold(lambda: layer.allocate(host))
    if weights.ram_budget is None:
        store = ExpertStore(weights.expert_layers, host)
    else:
        store = BudgetedStore(weights.expert_layers, host, weights.ram_budget - host.num_bytes, may_cache=True)
    is_embedding_pinned = embedding.device_address in driver.pinned
    return SimpleNamespace(
        store=store, left=limit - sum(driver.pinned.values()), is_embedding_pinned=is_embedding_pinned
    )


def test_512_mib_hold_a_ring_for_several_tokens_and_leave_the_embedding_to_the_card(tmp_path):
    loaded = load(512 * MIB, tmp_path / "experts")

    assert 60 <= loaded.store.most_at_once < 512
    assert loaded.left >= MARGIN and not loaded.is_embedding_pinned


@pytest.mark.parametrize("limit_mib", [*range(800, 4400, 450), *range(3930, 4090, 20)])
def test_every_limit_leaves_a_margin(limit_mib, tmp_path):
    """Everything just fits at about 4,070 MiB."""
    loaded = load(limit_mib * MIB, tmp_path / "experts")

    assert loaded.left >= MARGIN - MIB and loaded.is_embedding_pinned


def test_a_budget_in_ram_that_the_driver_will_not_pin_gets_a_ring_too(tmp_path):
    host, layer = HostMemory(driver := limit_pinning(HostDriver(), GIB)), HostExperts(Q4_K_EXPERT, 512)
    layer.paths[:] = file = tmp_path / "experts"
    file.touch()
    host.keep_margin(MARGIN)

    store = BudgetedStore([layer] * 4, host, 5 * GIB)

    assert 150 < store.most_at_once < 512 and sum(driver.pinned.values()) <= GIB - MARGIN


def test_a_driver_that_pins_next_to_nothing_is_refused_with_the_size(tmp_path):
    with pytest.raises(StrataError, match=r"would not pin 5\d.* MiB of RAM"):
        load(40 * MIB, tmp_path / "experts", embedding_bytes=MIB)


def test_an_embedding_that_moves_to_the_card_keeps_its_bytes(device, tmp_path):
    (tmp_path / "model").write_bytes(bytes(range(256)) * 64)
    weights = ModelWeights(None, HostMemory(limit_pinning(driver_for(device), MIB)), device, None)

    table = weights.hold_embedding(8192, (tmp_path / "model", 32))

    assert table.data.device == device and weights.host.num_bytes == 0
    assert bytes(table.data.tolist()) == (tmp_path / "model").read_bytes()[32 : 32 + 8192]
