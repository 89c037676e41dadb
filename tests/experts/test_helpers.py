"""A stage and its helpers from end to end, without vLLM's model around them. They share the one device."""

from unittest import mock

import numpy as np
import pytest
import torch

from strata_kernels.cache.lookup import Counter
from strata_kernels.experts import compute
from strata_kernels.helper.tables import HelperCounter
from strata_kernels.host.cpu_team import CpuTeam
from strata_kernels.matmul.dense import Tiling
from strata_kernels.quants import ggml
from strata_placement.deal import deal_by_share
from strata_placement.helper_deal import Kind
from strata_vllm.device.host_memory import HostMemory
from strata_vllm.experts import gpu_runner
from strata_vllm.experts.budgeted_store import BudgetedStore
from strata_vllm.experts.cache import ExpertCache
from strata_vllm.experts.gpu_runner import GpuExperts
from strata_vllm.experts.lanes.helper.card import Helper
from strata_vllm.experts.lanes.helper.speeds import measure_helper
from strata_vllm.experts.lanes.helper.workspace import Sizes
from strata_vllm.experts.lanes.host import HostLane
from strata_vllm.experts.pools import PAGE_BYTES
from strata_vllm.experts.store import ExpertStore
from strata_vllm.experts.tiers import Tiers
from tests.support.blocks import relative_error
from tests.support.capture import Capture
from tests.support.experts import expected_output, on_disk, random_layer, random_step
from tests.support.helpers import speeds_of
from tests.support.host_driver import driver_for
from tests.support.integrity import check_integrity
from tests.support.stalled_lane import running_clock, stalled

F16 = ("F16",) * 3
SHORT, LONG = 5, 8  # tokens of a prompt
SIZES = Sizes(top_k=2, max_tokens=LONG, piece_tokens=6)
RUN_WINDOW = compute.ExpertPass.run_window


@pytest.fixture(autouse=True)
def few_programs(device, monkeypatch):
    """The interpreter pays by the program, and windows have many."""
    monkeypatch.setattr("strata_placement.cost.calibration.LONG_PAIRS_PER_EXPERT", 2)
    if device.type == "cpu":
        monkeypatch.setattr(compute, "matvec_tiling", lambda qtype, num_columns: Tiling(128, 1, 4))
        monkeypatch.setattr(compute.ExpertPass, "run_window", compute.ExpertPass.run_pairs)


class Rig:
    """Slots are for each layer. The stage starts with each layer's first experts, and each helper with the next."""

    def __init__(
        self, device, stage_slots, helper_slots, types=(F16, F16), share=0, ram=None, dtype=torch.bfloat16,
        num_experts=8, sizes=SIZES, num_trunk_layers=None, **shape,
    ):  # fmt: skip
        self.device, self.driver, self.top_k = device, driver_for(device), sizes.top_k
        host = HostMemory(self.driver)
        self.layers = [random_layer(host, num_experts, kinds, seed=i, **shape) for i, kinds in enumerate(types)]
        store = BudgetedStore(on_disk(self.layers, ram[0]), host, *ram[1:]) if ram else ExpertStore(self.layers, host)
        sizes_of = [layer.shape.num_bytes for layer in self.layers]
        self.cache = ExpertCache(self.driver, store, stage_slots * sum(sizes_of) + 1, num_trunk_layers)
        self.helpers = [
            Helper(driver_for(device), self.cache, host, dtype, sizes, slots * sum(sizes_of[:num_trunk_layers]) + 1)
            for slots in helper_slots
        ]
        self.team = CpuTeam([layer.shape for layer in self.layers], num_experts, 2) if share else None
        lane = HostLane(store, self.team, host, torch.bfloat16, 64, self.top_k) if share or ram else None
        self.runner = GpuExperts(self.driver, self.cache, self.top_k, 4, lane, helpers=self.helpers)
        for index in range(len(types)):
            self.cache.set_deal(index, deal_by_share(share, num_experts))
        self.set_speeds(speeds_of())

    def open(self):
        self.cache.grow_to(8 * PAGE_BYTES)
        self.cache.start_from()
        for helper in self.helpers:
            with helper.on_card():
                helper.cache.grow_to(8 * PAGE_BYTES)
                helper.cache.warm()
        self.driver.synchronize()
        return self

    def set_speeds(self, speeds, pace=1.0):
        for helper in self.helpers:
            for shape in helper.shapes:
                helper.set_speeds(shape, speeds, pace)

    def step(self, ids, seed=0, tolerance=1e-2):
        """`ids` are the first layer's, or a number of tokens to route by chance. With ids, later layers idle."""
        num_tokens = ids if isinstance(ids, int) else len(ids)
        steps = [random_step(layer, num_tokens, self.top_k, 100 * seed + i) for i, layer in enumerate(self.layers)]
        if not isinstance(ids, int):
            for index, (_, routed, _) in enumerate(steps):
                routed[:] = torch.tensor(ids) if index == 0 else -1
        outs = [self.runner(index, *(tensor.to(self.device) for tensor in step)) for index, step in enumerate(steps)]
        self.check(steps, outs, tolerance)

    def check(self, steps, outs, tolerance):
        self.driver.synchronize()
        for layer, step, out in zip(self.layers, steps, outs, strict=True):
            if (step[1] >= 0).any():
                assert relative_error(out, expected_output(layer, *step)) < tolerance
        for cache in (self.cache, *(helper.cache for helper in self.helpers)):
            check_integrity(cache, self.cache.store)

    def count(self, counter, helper=0):
        return int((self.helpers[helper].cache if isinstance(counter, HelperCounter) else self.cache).counters[counter])

    def served(self):
        taken = sum(self.count(HelperCounter.TAKEN, helper) for helper in range(len(self.helpers)))
        return taken + sum(self.count(Counter(source)) for source in range(5))

    def held(self, helper=None, layer=0):
        cache = self.cache if helper is None else self.helpers[helper].cache
        return set(np.flatnonzero(~cache.absent_experts()[layer]).tolist())


def test_a_helper_computes_its_experts_in_every_kind_of_step(device):
    rig = Rig(device, 2, [3], [F16, ("F32", "F16", "BF16")]).open()
    assert (rig.held(), rig.held(0)) == ({0, 1}, {2, 3, 4})

    for seed, num_tokens in enumerate([1, 2, SHORT, LONG]):
        before = rig.count(HelperCounter.TAKEN)
        rig.step(num_tokens, seed)
        assert rig.count(HelperCounter.TAKEN) > before

    assert rig.served() == 2 * (3 + SHORT + LONG) * 2


def test_two_helpers_hold_different_experts_and_share_a_token(device):
    rig = Rig(device, 1, [2, 2]).open()
    assert (rig.held(0), rig.held(1)) == ({1, 2}, {3, 4})

    rig.step([[1, 3], [4, 0], [7, 6]])
    assert [rig.count(HelperCounter.TAKEN, helper) for helper in (0, 1)] == [1, 2]

    rig.step([[5, -1]])
    assert not rig.held(0) & rig.held(1)
    assert {5, 6, 7} <= rig.held() | rig.held(0) | rig.held(1)


@pytest.mark.parametrize(
    ("speeds", "num_taken"),
    [(speeds_of(per_tile=0.2), 4), (speeds_of(per_tile=1.2), 2), (speeds_of(fixed=4.5), 0), (speeds_of(toll=2.5), 0)],
    ids=["fast", "slow", "far", "dear to ask"],
)
def test_a_helper_takes_only_what_it_finishes_before_the_stage_would(speeds, num_taken, device):
    rig = Rig(device, 4, [4], [F16]).open()
    rig.set_speeds(speeds)

    rig.step([[4, 5], [6, 7]])

    assert rig.count(HelperCounter.TAKEN) == num_taken
    assert rig.count(HelperCounter.DECLINED) == rig.count(Counter.FETCHED) == 4 - num_taken
    rig.step([[-1, -1]])
    assert rig.held(0) == set(range(4, 4 + num_taken))  # what the stage fetched has left it


def test_a_helper_takes_over_what_the_stage_evicts(device):
    rig = Rig(device, 1, [1]).open()  # two slots on each card

    for ids in ([4, 5], [6, 7], [6, 7]):
        rig.step([ids])
    assert (rig.held(), rig.held(0)) == ({6, 7}, {4, 5})

    fetched = rig.count(Counter.FETCHED)
    rig.step([[4, 5]])
    assert (rig.count(HelperCounter.TAKEN), rig.count(Counter.FETCHED)) == (2, fetched)
    assert rig.count(HelperCounter.FILLED_BYTES) == 2 * rig.layers[0].shape.num_bytes
    assert rig.cache.count_uses()[0, 4] == 2


def test_a_slow_link_fills_a_slot_over_several_steps_and_it_is_not_used_until_then(device):
    rig = Rig(device, 0, [1], [("F32", "F16", "F32"), F16], width=72).open()  # three pieces
    rig.set_speeds(speeds_of(), pace=0.01)

    taken = []
    for _ in range(4):
        rig.step([[5, -1]])
        taken.append(rig.count(HelperCounter.TAKEN))

    assert taken == [0, 0, 0, 1]
    assert rig.count(HelperCounter.FILLED_BYTES) == rig.layers[0].shape.num_bytes


def test_a_slot_that_is_lost_while_it_fills_is_given_up(device):
    rig = Rig(device, 0, [1], [("F32", "F16", "F32"), F16], width=72).open()
    rig.set_speeds(speeds_of(), pace=0.01)
    rig.step([[5, -1]])

    with rig.helpers[0].on_card():
        rig.helpers[0].cache.shrink_to(0)
    rig.step([[5, -1]])

    assert rig.count(HelperCounter.FILLED_BYTES) == 3 * 4096


def test_a_fill_that_a_failed_step_never_started_is_forgotten(device, monkeypatch):
    rig = Rig(device, 0, [1]).open()

    def run_out(*args):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(gpu_runner, "combine", run_out)
        rig.step([[5, -1]])
    rig.driver.synchronize()
    rig.runner.helpers.forget_partial_step()

    rig.step([[5, -1]])
    assert rig.held(0) == {5}


def test_a_helper_works_beside_the_cpu_and_the_disk(device, tmp_path):
    rig = Rig(device, 1, [2], share=0.5, ram=(tmp_path / "experts", 400_000)).open()
    assert 0 < rig.cache.store.num_resident < 16

    for seed, num_tokens in enumerate([2, 2, SHORT, LONG, 1]):
        rig.step(num_tokens, seed, tolerance=2e-2)

    rig.runner.lane.check()
    assert min(map(rig.count, (HelperCounter.TAKEN, HelperCounter.FILLED_BYTES, Counter.ON_CPU))) > 0
    assert rig.served() == 2 * (5 + SHORT + LONG) * 2


@pytest.mark.skipif(torch.cuda.is_available(), reason="its streams stand in for the interpreter's")
@pytest.mark.parametrize("reads_disk", [False, True])
def test_each_piece_of_a_graph_joins_the_helpers_stream_and_waits_for_no_other(reads_disk, tmp_path, monkeypatch):
    capture = Capture(monkeypatch, is_piece=True)
    rig = Rig(
        torch.device("cpu"), 1, [2], share=0.5, ram=(tmp_path / "experts", 400_000) if reads_disk else None
    ).open()

    for index, layer in enumerate(rig.layers):
        capture.begin()
        rig.runner(index, *random_step(layer, 1, 2))
        assert capture.is_joined


def test_a_helper_that_ram_counts_on_takes_all_that_it_holds_however_slow(device, tmp_path):
    rig = Rig(device, 2, [3], [F16], ram=(tmp_path / "experts", (8 + 3) * 6 * 4096 + 1)).open()
    rig.set_speeds(speeds_of(toll=0.5))
    store = rig.cache.store

    Tiers(rig.driver, rig.runner).open(np.arange(8))
    rig.runner.forget_unanswered()
    rig.step([[2, 4]])
    rig.step(LONG)

    assert (rig.held(0), np.flatnonzero(store.holds(0)).tolist()) == ({2, 3, 4}, [5, 6, 7])
    assert rig.runner.streaming.num_bytes == 3 * rig.layers[0].shape.num_bytes
    assert store.layout.found_on_disk == 0 and rig.count(HelperCounter.DECLINED) == 0


@pytest.mark.slow
def test_a_helper_works_through_a_small_ring_and_forgets_what_a_late_disk_gave_it(device, tmp_path, monkeypatch):
    monkeypatch.setattr("strata_vllm.experts.budgeted_store.SMALLEST_RING", 5)
    rig = Rig(device, 1, [2], ram=(tmp_path / "experts", 0, True)).open()
    for seed, num_tokens in enumerate([4, SHORT, LONG]):
        rig.step(num_tokens, seed)
    assert rig.cache.store.most_at_once == 5 and rig.count(HelperCounter.TAKEN) > 0 and rig.held(0)

    with running_clock(), stalled(rig.runner.lane), mock.patch("strata_kernels.host.mailbox.wait_on_host"):
        for index, layer in enumerate(rig.layers):
            rig.runner(index, *(tensor.to(device) for tensor in random_step(layer, 4, 2, seed=7)))
        rig.driver.synchronize()
    rig.runner.forget_unanswered()
    rig.runner.lane.resume()

    assert not rig.held(0)
    rig.step(4, seed=7)


def test_a_fill_finds_its_expert_wherever_the_disk_tier_has_moved_it(device, tmp_path):
    rig = Rig(device, 0, [1], [("F32",) * 3, F16], ram=(tmp_path / "experts", 0), width=72).open()
    rig.set_speeds(speeds_of(), pace=0.01)

    rig.step([[5, -1]])
    for seed in (1, 2):  # with no RAM of its own, the next layer's experts take its place
        rig.cache.store.locate(1, np.arange(8))
        rig.step([[-1, -1]], seed)

    assert rig.held(0) == {5}


@pytest.mark.parametrize(("speeds", "num_agreed"), [(speeds_of(), 3), (speeds_of(toll=0.5), 0)], ids=["pays", "not"])
def test_a_long_prompt_streams_what_the_helper_does_not_compute(speeds, num_agreed, device):
    rig = Rig(device, 2, [3], [F16]).open()
    rig.set_speeds(speeds)
    tables = [table.clone() for table in rig.helpers[0].cache.pools[0].tables]

    rig.step(LONG)

    assert rig.runner.streaming.num_bytes == (6 - num_agreed) * rig.layers[0].shape.num_bytes
    assert all(map(torch.equal, tables, rig.helpers[0].cache.pools[0].tables))


def test_a_drafts_layer_and_a_chunk_too_long_for_the_parcel_stay_with_the_stage(device):
    rig = Rig(device, 1, [7], sizes=Sizes(2, 4, 4), num_trunk_layers=1).open()

    rig.step([[2, 3]] * 5)
    rig.step(1)

    assert rig.count(HelperCounter.TAKEN) <= 2
    assert rig.served() == 10 + 4


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
@pytest.mark.parametrize("num_tokens", [1, 2, LONG])
def test_float16_survives_products_beyond_its_range(num_tokens, device, monkeypatch):
    monkeypatch.setattr(compute.ExpertPass, "run_window", RUN_WINDOW)
    rig = Rig(device, 0, [8], [F16], dtype=torch.float16).open()
    x, _, weights = random_step(rig.layers[0], num_tokens, 2)
    x, ids = x * 1000, torch.tensor([[3, -1]] * num_tokens, dtype=torch.int32)
    gate, up, _ = (ggml.dequantize(*matrix) for matrix in rig.layers[0].blocks(3))
    assert (torch.nn.functional.silu(gate @ x[0].float()) * (up @ x[0].float())).abs().max() > 65504

    out = rig.runner(0, x.to(device), ids.to(device), weights.to(device))

    rig.check([(x, ids, weights)], [out], 1e-2)
    assert rig.count(HelperCounter.TAKEN) == num_tokens


def test_measuring_prices_every_kind_of_step_and_leaves_nothing_behind(device):
    rig = Rig(device, 1, [2], [F16], sizes=Sizes(2, 4, 2), num_experts=3).open()

    speeds = measure_helper(rig.helpers[0], rig.driver, None, 0, torch.bfloat16)

    assert min(speeds.fill, speeds.stage.fetch, speeds.toll, speeds.stage_per_pair) > 0
    assert all(speeds.trips[kind].fixed + speeds.trips[kind].per_tile > 0 for kind in Kind)
    assert rig.served() == 0
    rig.step(1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("num_tokens", "share", "dtype", "is_on_disk"),
    [(1, 0, torch.bfloat16, False), (4, 0.5, torch.bfloat16, False), (4, 0, torch.float16, True)],
)
def test_a_graph_captured_with_no_slots_follows_both_caches(num_tokens, share, dtype, is_on_disk, device, tmp_path):
    ram = (tmp_path / "experts", 100 << 20) if is_on_disk else None
    rig = Rig(device, 4, [8, 4], [("Q8_0",) * 3] * 3, share, ram, dtype, 32, Sizes(4, 64, 64), hidden=512, width=768)
    rig.set_speeds(speeds_of(per_tile=0.3), pace=0.6)
    inputs = [[tensor.to(device) for tensor in random_step(layer, num_tokens, 4)] for layer in rig.layers]
    for index, step in enumerate(inputs):
        rig.runner(index, *step)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outs = [rig.runner(index, *step) for index, step in enumerate(inputs)]
    rig.open()

    for seed in range(24):
        if seed in (10, 12):
            with rig.helpers[0].on_card():
                rig.helpers[0].cache.shrink_to(0) if seed == 10 else rig.helpers[0].cache.grow_to(8 * PAGE_BYTES)
        steps = [random_step(layer, num_tokens, 4, 10 * (seed % 7) + i) for i, layer in enumerate(rig.layers)]
        for targets, sources in zip(inputs, steps, strict=True):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source)
        rig.driver.synchronize()
        graph.replay()
        rig.check(steps, outs, 3e-2)
    assert all(
        rig.count(counter, helper) for counter in (HelperCounter.TAKEN, HelperCounter.FILLED_BYTES) for helper in (0, 1)
    )
